// Threads: torch's in a process that has torch, since they keep their cores busy between calls, and otherwise our own.
#include <pthread.h>

#include <atomic>

#include "system.h"

namespace {

// A thread that runs one task at a time. Between tasks it stays awake for a millisecond or two, and then sleeps.
class Worker {
  public:
    Worker* next = nullptr;  // In its pool.

    bool start() { return !pthread_create(&thread, nullptr, serve, this); }

    void ask(Task task, int rank, void* context) {
        this->task = task, this->rank = rank, this->context = context;
        wake(ASKED);
    }

    // Takes the task back if it has not begun, and otherwise waits for its end.
    void finish() {
        if (change(ASKED, IDLE)) return;
        for (int turn = 0; state != IDLE; turn++) wait_a_moment(turn);
    }

    void end() {
        wake(ENDING);
        pthread_join(thread, nullptr);
        pthread_cond_destroy(&woken), pthread_mutex_destroy(&lock);
    }

  private:
    enum State { IDLE, ASKED, WORKING, ENDING };
    static constexpr int TURNS_AWAKE = 5000;

    std::atomic<State> state{IDLE};
    Task task = nullptr;
    int rank = 0;
    void* context = nullptr;
    pthread_t thread{};
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t woken = PTHREAD_COND_INITIALIZER;

    bool change(State from, State to) { return state.compare_exchange_strong(from, to); }

    void wake(State to) {
        pthread_mutex_lock(&lock);
        state = to;
        pthread_mutex_unlock(&lock);
        pthread_cond_signal(&woken);
    }

    void wait_for_work() {
        for (int turn = 0; turn < TURNS_AWAKE && state == IDLE; turn++) wait_a_moment(turn);
        if (state != IDLE) return;
        pthread_mutex_lock(&lock);
        while (state == IDLE) pthread_cond_wait(&woken, &lock);
        pthread_mutex_unlock(&lock);
    }

    static void* serve(void* self) {
        for (Worker& worker = *static_cast<Worker*>(self); worker.state != ENDING; worker.wait_for_work()) {
            if (!worker.change(ASKED, WORKING)) continue;
            worker.task(worker.rank, worker.context);
            worker.state = IDLE;
        }
        return nullptr;
    }
};

// A pool is a list of workers. Each call takes one for itself, so Python's threads can call side by side. No lock
// guards the idle ones, since a fork could copy it while it is held.
std::atomic<Worker*> idle_pools[64];

void end_pool(Worker* pool) {
    while (Worker* worker = pool) {
        pool = worker->next;
        worker->end();
        delete worker;
    }
}

Worker* take_pool() {
    for (std::atomic<Worker*>& place : idle_pools) {
        if (Worker* pool = place.exchange(nullptr)) return pool;
    }
    return nullptr;
}

void put_back(Worker* pool) {
    for (std::atomic<Worker*>& place : idle_pools) {
        if (Worker* none = nullptr; place.compare_exchange_strong(none, pool)) return;
    }
    end_pool(pool);
}

// Null if the system allows no more threads. The others then do its share.
Worker* new_worker() {
    Worker* worker = new Worker;
    if (worker->start()) return worker;
    delete worker;
    return nullptr;
}

void run_on_pool(int threads, Task task, void* context) {
    Worker *pool = take_pool(), **place = &pool;
    for (int rank = 1; rank < threads && (*place || (*place = new_worker())); rank++) {
        (*place)->ask(task, rank, context);
        place = &(*place)->next;
    }
    task(0, context);
    for (Worker* worker = pool; worker != *place; worker = worker->next) worker->finish();
    put_back(pool);
}

// `torch_parallel_for` and `torch_get_num_threads`, from torch's stable C interface.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*)(int64_t, int64_t, void*), void*);
using CountThreads = int32_t (*)(uint32_t* count);
std::atomic<ParallelFor> torchs_parallel_for;
std::atomic<CountThreads> count_torchs_threads;

// torch would wake all of its threads, so it is passed over where a container's quota allows fewer.
bool run_on_torch(int threads, Task task, void* context) {
    const ParallelFor parallel_for = torchs_parallel_for;
    uint32_t count = 0;
    if (!parallel_for || count_torchs_threads.load()(&count) || int(count) != threads) return false;
    auto run = [&](int64_t rank) { task(int(rank), context); };
    auto call = [](int64_t rank, int64_t, void* what) { (*static_cast<decltype(run)*>(what))(rank); };
    return !parallel_for(0, threads, 1, call, &run);
}

}  // namespace

void run_on_threads(int threads, Task task, void* context) {
    if (threads == 1) return task(0, context);
    if (!run_on_torch(threads, task, context)) run_on_pool(threads, task, context);
}

// They start again when they are needed.
EXPORTED void end_threads() {
    while (Worker* pool = take_pool()) end_pool(pool);
}

EXPORTED void borrow_threads(ParallelFor parallel_for, CountThreads count_threads) {
    count_torchs_threads = count_threads;
    torchs_parallel_for = parallel_for;
}
