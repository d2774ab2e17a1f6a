// Threads, from OpenMP, and the scratch memory of one call.
#pragma once
#include <omp.h>

#include <atomic>
#include <memory>
#include <new>
#include <vector>

#include "tile.h"

// Uninitialised rows of words. Made before a parallel region, which an exception cannot leave.
class Scratch {
  public:
    Scratch(long rows, long width)
        : stride(padded_stride(width)), data(new (ALIGNMENT) float[std::max(rows, 1L) * stride]) {}

    float* operator[](long row) const { return data.get() + row * stride; }
    Matrix matrix() const { return {data.get(), stride}; }

  private:
    static constexpr std::align_val_t ALIGNMENT{64};
    struct Free {
        void operator()(float* memory) const { operator delete[](memory, ALIGNMENT); }
    };
    long stride;
    std::unique_ptr<float[], Free> data;
};

// One thread's view of the threads that share some work.
class Team {
  public:
    const int size, rank;

    // Runs work(team) on every thread. OpenMP may give fewer than were asked for.
    template <class Work>
    static void run(int threads, Work work) {
        std::vector<Progress> progress(threads);
#pragma omp parallel num_threads(threads)
        {
            Team team(omp_get_num_threads(), omp_get_thread_num(), progress.data());
            work(team);
        }
    }

    // Runs work(team) on the calling thread alone.
    template <class Work>
    static void alone(Work work) {
        Progress progress;
        Team team(1, 0, &progress);
        work(team);
    }

    // Calls work(item) once for each item, and waits for the team. A thread goes through its own range in order, and
    // then helps with the others', since cores that are shared, or of two kinds, do not run equally fast.
    template <class Work>
    void share(long items, Work work) {
        for (int turn = 0; turn < size; turn++) {
            int owner = (rank + turn) % size;
            long first = items * owner / size, end = items * (owner + 1) / size;
            for (long item; (item = first + progress[owner].taken[phase].fetch_add(1)) < end;) work(item);
        }
        phase ^= 1;
        progress[rank].taken[phase] = 0;
        if (size > 1) {
#pragma omp barrier
        }
    }

    // The same for rows, of which one is too little to hand out.
    template <class Work>
    void share_rows(long rows, Work work) {
        share(parts_of(rows, 4), [&](long item) {
            for (long row = item * 4; row < std::min(rows, item * 4 + 4); row++) work(row);
        });
    }

  private:
    struct alignas(64) Progress {
        std::atomic<long> taken[2] = {};  // Used in turns, so that one can be cleared while the other counts.
    };
    Progress* progress;
    int phase = 0;

    Team(int size, int rank, Progress* progress) : size(size), rank(rank), progress(progress) {}
};
