// How products are cut into tasks. No cut changes a sum.
#include "runtime/multiplier.h"

namespace treadle {
namespace {

constexpr int kLeastPartRows = 16;  // fewer would not repay reading the weights again

// Rows are cut only when the panels would leave over a twentieth of the threads' time unused.
int row_parts(int rows, int panels, int threads) {
    const auto is_even = [&](int pieces) { return 20 * pieces >= 19 * ceil_div(pieces, threads) * threads; };
    int parts = 1;
    while (!is_even(parts * panels) && rows >= 2 * parts * kLeastPartRows) parts *= 2;
    return parts;
}

// A task wants several panels, but the busiest expert's must stay a small part of a thread's work.
int task_panels(const Product* products, int count, int panels, int threads) {
    int64_t total_rows = 0, most_rows = 0;
    for (int i = 0; i < count; i++)
        total_rows += products[i].rows, most_rows = std::max<int64_t>(most_rows, products[i].rows);
    if (total_rows == most_rows * count) return kMaxStreams;
    return std::clamp<int64_t>(total_rows * panels / (threads * most_rows * 8), 1, kMaxStreams);
}

}  // namespace

void Multiplier::multiply(const Input& input, const Product* products, int count, int panels) {
    const int threads = cpu_.pool.size();
    const int parts = count == 1 ? row_parts(products->rows, panels, threads) : 1;
    const int per_share = count * parts;
    // Each thread gets as many tasks, and they lie in its own stretch of every matrix.
    const int wanted = per_share * ceil_div(panels, task_panels(products, count, panels, threads));
    const int64_t shares = std::min(panels, ceil_div(ceil_div(wanted, threads) * threads, per_share));
    cpu_.pool.for_each(shares * per_share, [&](int task, int) {
        const int64_t share = task / per_share, part = task % parts;
        Product product = products[task % per_share / parts];
        const int first_row = product.rows * part / parts;
        product.rows = product.rows * (part + 1) / parts - first_row;
        product.inputs += first_row * input.row_bytes_;
        if (product.low_rank) product.low_rank += first_row;
        product.output += first_row * product.output_stride;
        cpu_.kernels.multiply(product, {int(share * panels / shares), int((share + 1) * panels / shares)});
    });
}

}  // namespace treadle
