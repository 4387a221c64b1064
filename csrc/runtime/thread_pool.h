// A persistent pool for many short parallel loops.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace treadle {

// Each thread walks its own stretch of the tasks, which keeps its reads sequential, and then takes
// from the ends of the others'. A loop waits for tasks and never for threads, so a thread that has
// lost its core to another process delays one task at most.
class ThreadPool {
public:
    explicit ThreadPool(int threads);
    ~ThreadPool();

    int size() const { return size_; }

    // Calls `body(task, thread)` for each task. The caller works too, as thread 0.
    // The body must not throw, and only one loop may run at a time.
    template <class Body>
    void for_each(int tasks, const Body& body, const char* name = __builtin_FUNCTION()) {
        if (is_tracing_) return run_traced(tasks, &body, call<Body>, name);
        if (tasks > 1 && size_ > 1) return run(tasks, &body, call<Body>, 0);
        for (int task = 0; task < tasks; task++) body(task, 0);
    }

    // Calls `body(thread)` on each thread.
    template <class Body>
    void on_each_thread(const Body& body) {
        const auto task = [&](int, int thread) { body(thread); };
        run(stretches_.size(), &task, call<decltype(task)>, kNoStealing);
    }

    // Each loop's name and its tasks' seconds. The time between two loops is one without a name.
    using Trace = std::vector<std::pair<std::string, std::vector<double>>>;

    // Until `end_trace`, work is cut for `threads` threads, and the caller runs and times it all.
    void begin_trace(int threads);
    Trace end_trace();

private:
    using Call = void (*)(const void* body, int task, int thread);
    static constexpr uint64_t kNoStealing = uint64_t(1) << 63;

    template <class Body>
    static void call(const void* body, int task, int thread) {
        (*static_cast<const Body*>(body))(task, thread);
    }

    struct alignas(128) Stretch {
        std::atomic<uint64_t> bounds{0};  // the next task, and in the high half the end
        int take(bool from_end);
    };

    void run(int tasks, const void* body, Call call, uint64_t flags);
    void run_traced(int tasks, const void* body, Call call, const char* name);
    double lap_seconds();
    void work(int thread, uint64_t loop_number);
    void serve(int thread);
    void stop();

    int size_;
    std::vector<Stretch> stretches_;
    std::vector<std::thread> workers_;
    bool is_tracing_ = false;
    Trace trace_;
    std::chrono::steady_clock::time_point lap_start_;
    alignas(128) std::atomic<uint64_t> loop_number_{0};
    const void* body_ = nullptr;
    Call call_ = nullptr;
    alignas(128) std::atomic<int> unfinished_{0};
    alignas(128) std::atomic<int> sleepers_{0};
    std::atomic<bool> stopping_{false};
    std::mutex mutex_;
    std::condition_variable wake_;
};

}  // namespace treadle
