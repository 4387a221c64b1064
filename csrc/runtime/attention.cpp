#include "runtime/attention.h"

#include <algorithm>

namespace treadle {
namespace {

constexpr int kTeamQueries = 48;
constexpr int kTasksPerThread = 4;
constexpr size_t kMaxSplitFloats = 4 << 20;

int visible_in(const Row& row, int block) {
    return std::clamp(row.position + 1 - block * kBlockSize, 0, kBlockSize);
}

bool share_block(const Row& a, const Row& b, int block) {
    if (visible_in(a, block) == 0 || visible_in(b, block) == 0) return false;
    if (a.pages == b.pages) return true;
    const int first = block * kBlockPages;
    return visible_in(a, block) == kBlockSize && visible_in(b, block) == kBlockSize &&
           std::equal(a.pages + first, a.pages + first + kBlockPages, b.pages + first);
}

// A short block repeats its last page, so that the kernel may read whole tiles.
int page_of(const Row& row, int block, int index) {
    return row.pages[std::min(block * kBlockPages + index, row.position / kPageSize)];
}

int floats_per_token(const AttentionLayer& layer) {
    return layer.heads_per_kv() * partial_size(layer.shape.head_dim);
}

}  // namespace

void Attention::run(const AttentionLayer& layer, const std::vector<Row>& rows) {
    const size_t floats_per_head = form_teams(layer, rows);
    const size_t queries = std::max(kTeamQueries, layer.heads_per_kv());
    for (Workspace& workspace : workspaces_) {
        workspace.queries.resize(queries);
        workspace.visible.resize(queries);
        workspace.totals.resize(queries * partial_size(layer.shape.head_dim));
        workspace.partials.resize(workspace.totals.size());
    }
    const int threads = cpu_.pool.size();
    const bool too_few = threads > 1 && int(teams_.size()) * layer.shape.heads < kTasksPerThread * threads;
    if (too_few && floats_per_head * layer.shape.heads <= kMaxSplitFloats) {
        run_split(layer, floats_per_head);
    } else {
        run_whole(layer);
    }
}

// Returns the room that one head's partial results would take.
size_t Attention::form_teams(const AttentionLayer& layer, const std::vector<Row>& rows) {
    const int largest = kTeamQueries / layer.heads_per_kv();
    teams_.clear();
    for (int i = 0; i < int(rows.size()); i++) {
        if (i == 0 || teams_.back().size >= largest || !share_block(rows[i - 1], rows[i], 0)) {
            teams_.push_back({&rows[i], i, 0, 0, 0});
        }
        Team& team = teams_.back();
        team.size++;
        team.blocks = std::max(team.blocks, rows[i].position / kBlockSize + 1);
    }
    size_t floats = 0;
    for (Team& team : teams_) {
        team.partials_at = floats;
        floats += size_t(team.blocks) * team.size * floats_per_token(layer);
    }
    return floats;
}

void Attention::run_whole(const AttentionLayer& layer) {
    const int teams = teams_.size(), tasks = teams * layer.shape.heads;
    const auto task_at = [&](int index) { return Task{&teams_[index % teams], index / teams, 0}; };
    cpu_.pool.for_each(tasks, [&](int index, int thread) {
        Workspace& workspace = workspaces_[thread];
        float *totals = workspace.totals.data(), *partials = workspace.partials.data();
        Task task = task_at(index);
        for (; task.block < task.team->blocks; task.block++) {
            Task next = {task.team, task.head, task.block + 1};
            if (next.block == task.team->blocks) next = task_at(std::min(index + 1, tasks - 1));
            attend(layer, task, next, workspace, task.block == 0 ? totals : partials);
            if (task.block > 0) merge(layer, task, partials, totals);
        }
        finish(layer, task, totals);
    });
}

void Attention::run_split(const AttentionLayer& layer, size_t floats_per_head) {
    const size_t heads = layer.shape.heads;
    if (split_partials_.size() < floats_per_head * heads) split_partials_.resize(floats_per_head * heads);
    if (blocks_done_.size() < teams_.size() * heads) {
        blocks_done_ = std::vector<std::atomic<int>>(teams_.size() * heads);
    }
    tasks_.clear();
    for (int head = 0; head < layer.shape.heads; head++) {
        for (const Team& team : teams_) {
            for (int block = 0; block < team.blocks; block++) tasks_.push_back({&team, head, block});
        }
    }
    cpu_.pool.for_each(tasks_.size(), [&](size_t index, int thread) {
        Task task = tasks_[index];
        const Team& team = *task.team;
        float* totals = split_partials_.data() + task.head * floats_per_head + team.partials_at;
        const size_t block_floats = size_t(team.size) * floats_per_token(layer);
        const Task next = tasks_[std::min(index + 1, tasks_.size() - 1)];
        attend(layer, task, next, workspaces_[thread], totals + task.block * block_floats);

        // Whoever computes the last block merges them all.
        std::atomic<int>& done = blocks_done_[(&team - teams_.data()) * heads + task.head];
        if (++done < team.blocks) return;
        done = 0;
        for (task.block = 1; task.block < team.blocks; task.block++) {
            merge(layer, task, totals + task.block * block_floats, totals);
        }
        finish(layer, task, totals);
    });
}

void Attention::attend(const AttentionLayer& layer, Task task, Task next, Workspace& workspace,
                       float* partials) const {
    const Team& team = *task.team;
    const int heads = layer.heads_per_kv(), head_dim = layer.shape.head_dim;
    for (int first = 0, end; first < team.size; first = end) {
        end = first + 1;
        if (visible_in(team.rows[first], task.block) == 0) continue;
        while (end < team.size && share_block(team.rows[end - 1], team.rows[end], task.block)) end++;

        AttentionBlock block;
        block.rows = (end - first) * heads;
        block.queries = workspace.queries.data();
        block.visible = workspace.visible.data();
        block.head_dim = head_dim;
        for (int token = first, row = 0; token < end; token++) {
            const float* query = layer.queries.row(team.first + token) + task.head * heads * head_dim;
            for (int head = 0; head < heads; head++, row++) {
                workspace.queries[row] = query + head * head_dim;
                workspace.visible[row] = visible_in(team.rows[token], task.block);
            }
        }
        const Task ahead = end < team.size ? task : next;
        const Row& row_ahead = end < team.size ? team.rows[end] : next.team->rows[0];
        for (int i = 0; i < kBlockPages; i++) {
            const int page = page_of(team.rows[end - 1], task.block, i);
            block.keys[i] = layer.cache.keys(layer.shape, task.head, page);
            block.values[i] = layer.cache.values(layer.shape, task.head, page);
            block.next_keys[i] =
                layer.cache.keys(layer.shape, ahead.head, page_of(row_ahead, ahead.block, i));
        }
        cpu_.kernels.attend_block(block, layer.scale, partials + first * floats_per_token(layer));
    }
}

void Attention::merge(const AttentionLayer& layer, Task task, const float* partials,
                      float* totals) const {
    for (int token = 0; token < task.team->size; token++) {
        if (visible_in(task.team->rows[token], task.block) == 0) continue;
        const int at = token * floats_per_token(layer);
        cpu_.kernels.merge_partials(totals + at, partials + at, layer.heads_per_kv(),
                                    layer.shape.head_dim);
    }
}

void Attention::finish(const AttentionLayer& layer, Task task, const float* totals) const {
    const int heads = layer.heads_per_kv(), head_dim = layer.shape.head_dim;
    for (int token = 0; token < task.team->size; token++) {
        float* output = layer.output.row(task.team->first + token) + task.head * heads * head_dim;
        for (int head = 0; head < heads; head++, totals += partial_size(head_dim)) {
            cpu_.kernels.finish_attention(totals, head_dim, output + head * head_dim);
        }
    }
}

}  // namespace treadle
