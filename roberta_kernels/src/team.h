// Sharing work between threads, and the scratch memory of one call.
#pragma once
#include <atomic>
#include <memory>
#include <vector>

#include "packing.h"

// Uninitialised values. They are made before a team runs, which it does only if there was memory for all.
template <class Value>
class Buffer {
  public:
    explicit Buffer(Index count) : data(static_cast<Value*>(allocate(std::max(count, Index{1}) * sizeof(Value)))) {}

    Value& operator[](Index index) const { return data.get()[index]; }
    Value* begin() const { return data.get(); }

  private:
    struct Release {
        void operator()(Value* memory) const { release(memory); }
    };
    std::unique_ptr<Value, Release> data;
};

// Uninitialised rows of words.
class Scratch {
  public:
    Scratch(Index rows, Index width) : stride(padded_stride(width)), words(rows * stride) {}

    float* operator[](Index row) const { return words.begin() + row * stride; }
    Matrix matrix() const { return {words.begin(), stride}; }

  private:
    Index stride;
    Buffer<float> words;
};

// One thread's view of the threads that share some work. All go through the same calls of `share`.
class Team {
  public:
    const int size, rank;

    // Runs work(team) on up to so many threads.
    template <class Work>
    static void run(int threads, Work work) {
        const Buffer<Counter> counters(threads + 1);
        if (is_out_of_memory()) return;
        std::uninitialized_value_construct_n(counters.begin(), threads + 1);
        auto join = [&](int rank) {
            Team team(threads, rank, counters.begin());
            work(team);
        };
        run_on_threads(threads, [](int rank, void* what) { (*static_cast<decltype(join)*>(what))(rank); }, &join);
    }

    // Runs work(team) on the calling thread alone.
    template <class Work>
    static void alone(Work work) {
        Counter counters[2];
        Team team(1, 0, counters);
        work(team);
    }

    // Calls work(item) once for each item, and waits until all are done. A thread goes through its own range in order,
    // and then helps with the others', since cores that are shared, or of two kinds, do not run equally fast.
    // It waits for items and not for threads, so one that has lost its core between two items holds up no other.
    template <class Work>
    void share(Index items, Work work) {
        Index done = 0;
        for (int turn = 0; turn < size; turn++) {
            const int owner = (rank + turn) % size;
            const Index first = earlier + items * owner / size, end = earlier + items * (owner + 1) / size;
            for (Index number; (number = take(next[owner], first, end)) < end; done++) work(number - earlier);
        }
        earlier += items;
        if (done) finished.value.fetch_add(done, std::memory_order_release);
        for (int turn = 0; finished.value.load(std::memory_order_acquire) < earlier; turn++) wait_a_moment(turn);
    }

    // The same for rows, of which one is too little to hand out.
    template <class Work>
    void share_rows(Index rows, Work work) {
        share(parts_of(rows, 4), [&](Index item) {
            for (Index row = item * 4; row < std::min(rows, item * 4 + 4); row++) work(row);
        });
    }

  private:
    struct alignas(64) Counter {
        std::atomic<Index> value{0};
    };
    // Items are numbered through all calls of `share`. So a thread that is behind finds the earlier ones taken.
    Index earlier = 0;
    Counter &finished, *next;  // How many items are done, and the next in each thread's range.

    Team(int size, int rank, Counter* counters) : size(size), rank(rank), finished(counters[size]), next(counters) {}

    // The number of an item that is now this thread's. It is `end` or more if the range has none left.
    static Index take(Counter& next, Index first, Index end) {
        for (Index seen = next.value.load(std::memory_order_relaxed);;) {
            const Index number = std::max(seen, first);
            if (number >= end || next.value.compare_exchange_weak(seen, number + 1, std::memory_order_relaxed)) {
                return number;
            }
        }
    }
};
