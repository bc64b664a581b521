// Runs a GPU kernel on the host. Each of a block's threads is a user-level thread with a stack of
// its own, which runs until it meets a barrier or a shuffle. The order of threads and blocks comes
// from a seed, so a missing barrier gives a wrong result every time, and not just by bad luck.

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

namespace {

constexpr int kWarp = 32, kMostThreads = 1024;
constexpr size_t kStack = 4 << 20, kGuard = 64 << 20;
constexpr char kPoison = -1;  // As a float of either width, these bytes are a NaN.
enum Status { kOk, kIllegalAddress, kDivergence };
enum State { kReady, kAtShuffle, kAtBarrier, kDone };

struct Thread {
  jmp_buf resume;
  char* stack;
  bool has_started;
  State state;
  void* site;  // The barrier or shuffle at which it waits.
  int offered, distance, received;
} threads[kMostThreads];

jmp_buf scheduler;
sigjmp_buf on_fault;
int thread_index, block_index;
char* shared_memory;
void (*kernel)(void*);
void* arguments;

void wait_at(State state, void* site) {
  Thread& self = threads[thread_index];
  self.state = state, self.site = site;
  if (!_setjmp(self.resume)) _longjmp(scheduler, 1);
}

void thread_main() {
  for (;;) kernel(arguments), wait_at(kDone, nullptr);
}

void run_thread(int index) {
  Thread& thread = threads[thread_index = index];
  if (_setjmp(scheduler)) return;
  if (thread.has_started) _longjmp(thread.resume, 1);
  if (!thread.stack)
    thread.stack = (char*)mmap(0, kStack, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ucontext_t context;
  getcontext(&context);
  // Stacks that end at different offsets do not compete for the same lines of the cache.
  context.uc_stack = {thread.stack, 0, kStack - 832 * index};
  makecontext(&context, thread_main, 0);
  thread.has_started = true;
  setcontext(&context);
}

// Seed 0 counts up, seed 1 counts down, and any other shuffles.
std::vector<int> order(int count, unsigned seed) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  if (seed == 1) std::reverse(numbers.begin(), numbers.end());
  if (seed > 1) std::shuffle(numbers.begin(), numbers.end(), std::minstd_rand(seed));
  return numbers;
}

bool wait_together(int first, int count) {
  return std::all_of(threads + first, threads + first + count, [&](const Thread& thread) {
    return thread.state == threads[first].state && thread.site == threads[first].site;
  });
}

Status run_block(int count, unsigned seed) {
  const auto warps = order(count / kWarp, seed), lanes = order(kWarp, seed);
  do {
    for (int warp : warps) {
      Thread* own = threads + warp * kWarp;
      do {
        for (int lane : lanes) run_thread(warp * kWarp + lane);
        if (!wait_together(warp * kWarp, kWarp)) return kDivergence;
        for (int lane : lanes) own[lane].received = own[lane ^ own[lane].distance].offered;
      } while (own->state == kAtShuffle);
    }
    if (!wait_together(0, count)) return kDivergence;
  } while (threads[0].state != kDone);
  return kOk;
}

// Poisoned memory between two stretches that no one may touch. One of its ends meets its guard.
struct Guarded {
  char *mapping, *start;
  size_t size, open;

  Guarded(size_t size, size_t alignment, bool at_end) : size(size) {
    const size_t page = getpagesize();
    open = (size + page - 1) / page * page;
    mapping = (char*)mmap(0, open + 2 * kGuard, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(mapping + kGuard, open, PROT_READ | PROT_WRITE);
    memset(mapping + kGuard, kPoison, open);
    start = mapping + kGuard + (at_end ? (open - size) / alignment * alignment : 0);
  }
  bool is_untouched_outside() const {
    auto is_poison = [](char byte) { return byte == kPoison; };
    return std::all_of(mapping + kGuard, start, is_poison) &&
           std::all_of(start + size, mapping + kGuard + open, is_poison);
  }
  void release() const { munmap(mapping, open + 2 * kGuard); }
};

}  // namespace

extern "C" {

int emulated_thread() { return thread_index; }
int emulated_block() { return block_index; }
char* emulated_shared() { return shared_memory; }
void emulated_barrier() { wait_at(kAtBarrier, __builtin_return_address(0)); }

int emulated_shuffle(int mask, int value, int distance, int last_lane) {
  if (mask != -1 || last_lane != kWarp - 1 || distance >= kWarp) siglongjmp(on_fault, kDivergence);
  threads[thread_index].offered = value, threads[thread_index].distance = distance;
  wait_at(kAtShuffle, __builtin_return_address(0));
  return threads[thread_index].received;
}

// `words` are the kernel's parameters. Where `owners[i]` is not negative, word `i` points into the
// allocation `bases[owners[i]]`, which the kernel gets as a guarded copy.
int run_grid(void (*entry)(void*), int blocks, int count, size_t shared_bytes, char** words,
             int word_count, const int* owners, char** bases, const size_t* sizes, int allocations,
             size_t alignment, unsigned seed) {
  const bool at_end = seed % 2 == 0;
  std::vector<Guarded> copies;
  for (int i = 0; i < allocations; i++) {
    copies.emplace_back(sizes[i], alignment, at_end);
    memcpy(copies[i].start, bases[i], sizes[i]);
  }
  for (int i = 0; i < word_count; i++)
    if (owners[i] >= 0) words[i] = copies[owners[i]].start + (words[i] - bases[owners[i]]);
  const Guarded shared(shared_bytes, 16, at_end);
  kernel = entry, arguments = words, shared_memory = shared.start;

  // A wide load from an address that is not aligned faults on the host too.
  struct sigaction catching = {}, before;
  catching.sa_handler = [](int) { siglongjmp(on_fault, kIllegalAddress); };
  sigaction(SIGSEGV, &catching, &before);
  volatile int status = sigsetjmp(on_fault, 1);
  if (status == kOk)
    for (int block : order(blocks, seed)) {
      block_index = block;
      memset(shared.start, kPoison, shared_bytes);
      if ((status = run_block(count, seed)) != kOk) break;
    }
  sigaction(SIGSEGV, &before, nullptr);
  if (status != kOk)
    for (Thread& thread : threads) thread.has_started = false;

  for (int i = 0; i < allocations; i++) {
    if (!copies[i].is_untouched_outside()) status = kIllegalAddress;
    if (memcmp(bases[i], copies[i].start, sizes[i])) memcpy(bases[i], copies[i].start, sizes[i]);
    copies[i].release();
  }
  if (!shared.is_untouched_outside()) status = kIllegalAddress;
  shared.release();
  return status;
}
}
