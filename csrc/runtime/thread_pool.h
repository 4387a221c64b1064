// A persistent pool for many short parallel loops.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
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

    int size() const { return int(stretches_.size()); }

    // Calls `body(task, thread)` for each task. The caller works too, as thread 0.
    // The body must not throw, and only one loop may run at a time.
    template <class Body>
    void for_each(int tasks, const Body& body) {
        if (tasks == 1 || size() == 1) {
            for (int task = 0; task < tasks; task++) body(task, 0);
            return;
        }
        run(tasks, &body, [](const void* erased, int task, int thread) {
            (*static_cast<const Body*>(erased))(task, thread);
        });
    }

private:
    using Call = void (*)(const void* body, int task, int thread);

    struct alignas(128) Stretch {
        std::atomic<uint64_t> bounds{0};  // the next task, and in the high half the end
        int take(bool from_end);
    };

    void run(int tasks, const void* body, Call call);
    void work(int thread);
    void serve(int thread);
    void stop();

    std::vector<Stretch> stretches_;
    std::vector<std::thread> workers_;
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
