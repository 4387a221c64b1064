#include "runtime/thread_pool.h"

#include <utility>

#include "runtime/check.h"

namespace treadle {
namespace {

// Long enough to bridge the gap between two steps, so that a busy engine never pays for waking.
constexpr std::chrono::microseconds kSpinTime{1500};

// Spins for a few microseconds, and then offers the core to whoever else wants it.
template <class Condition>
bool spin_briefly(const Condition& is_met) {
    for (int i = 0; i < 400; i++) {
        if (is_met()) return true;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
    }
    std::this_thread::yield();
    return false;
}

int checked(int threads) {
    check(threads >= 1 && threads <= 4096, "the number of threads must be from 1 to 4096");
    return threads;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : size_(checked(threads)), stretches_(threads) {
    try {
        for (int thread = 1; thread < threads; thread++) {
            workers_.emplace_back([this, thread] { serve(thread); });
        }
    } catch (...) {
        stop();
        throw;
    }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
    {
        std::lock_guard lock(mutex_);
        stopping_ = true;
        loop_number_++;
    }
    wake_.notify_all();
    for (std::thread& worker : workers_) worker.join();
}

int ThreadPool::Stretch::take(bool from_end) {
    uint64_t seen = bounds.load(std::memory_order_relaxed);
    while (uint32_t(seen) < (seen & ~kNoStealing) >> 32 && !(from_end && seen & kNoStealing)) {
        const uint64_t rest = from_end ? seen - (uint64_t(1) << 32) : seen + 1;
        if (bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire)) {
            return from_end ? rest >> 32 : uint32_t(seen);
        }
    }
    return -1;
}

void ThreadPool::run(int tasks, const void* body, Call call, uint64_t flags) {
    body_ = body, call_ = call;
    unfinished_.store(tasks, std::memory_order_relaxed);
    for (uint64_t thread = 0, threads = stretches_.size(); thread < threads; thread++) {
        const uint64_t first = tasks * thread / threads, end = tasks * (thread + 1) / threads;
        stretches_[thread].bounds.store(flags | end << 32 | first, std::memory_order_release);
    }
    const uint64_t number = ++loop_number_;
    if (sleepers_ > 0) {
        std::lock_guard lock(mutex_);
        wake_.notify_all();
    }
    work(0, number);
    while (!spin_briefly([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
    }
}

void ThreadPool::work(int thread, uint64_t loop_number) {
    const int threads = stretches_.size();
    // A thread that searched on into the next loop would leave its own stretch to others.
    for (int i = 0; i < threads && loop_number_.load(std::memory_order_relaxed) == loop_number; i++) {
        Stretch& stretch = stretches_[(thread + i) % threads];
        int finished = 0;
        // Holding a task keeps its loop open, so the body that is read after taking it is valid.
        for (int task; (task = stretch.take(i > 0)) >= 0; finished++) call_(body_, task, thread);
        // At once, so that the loop does not wait for a search through many empty stretches.
        if (finished) unfinished_.fetch_sub(finished, std::memory_order_release);
    }
}

void ThreadPool::serve(int thread) {
    uint64_t served = 0;
    const auto has_news = [&] { return loop_number_ != served; };
    while (!stopping_) {
        const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
        while (!spin_briefly(has_news)) {
            if (std::chrono::steady_clock::now() < deadline) continue;
            std::unique_lock lock(mutex_);
            sleepers_++;
            wake_.wait(lock, has_news);
            sleepers_--;
        }
        work(thread, served = loop_number_);
    }
}

void ThreadPool::begin_trace(int threads) {
    size_ = checked(threads), is_tracing_ = true;
    lap_seconds();
}

ThreadPool::Trace ThreadPool::end_trace() {
    trace_.push_back({"", {lap_seconds()}});
    size_ = stretches_.size(), is_tracing_ = false;
    return std::exchange(trace_, {});
}

void ThreadPool::run_traced(int tasks, const void* body, Call call, const char* name) {
    trace_.push_back({"", {lap_seconds()}});
    trace_.push_back({name, std::vector<double>(tasks)});
    lap_seconds();
    for (int64_t task = 0, owner = 0; task < tasks; task++) {
        while (tasks * (owner + 1) / size_ <= task) owner++;
        call(body, task, owner);
        trace_.back().second[task] = lap_seconds();
    }
}

double ThreadPool::lap_seconds() {
    const auto start = std::exchange(lap_start_, std::chrono::steady_clock::now());
    return std::chrono::duration<double>(lap_start_ - start).count();
}

}  // namespace treadle
