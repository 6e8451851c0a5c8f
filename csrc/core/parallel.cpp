#include "core/parallel.h"

#include <atomic>
#include <cfenv>
#include <exception>

// libgomp's stable entry point, which is what `#pragma omp parallel` becomes under GCC. Calling it
// by name keeps a Clang build on torch's thread pool too; Clang's pragma would start a second one.
extern "C" void GOMP_parallel(void (*function)(void*), void* data, unsigned threads,
                              unsigned flags);

namespace npu_ops {
namespace {

// torch.set_flush_denormal reaches only some threads, which would tie results to the schedule.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

struct Team {
  const int64_t tasks;
  const std::function<void(int64_t, int)>& body;
  std::atomic<int64_t> next_task{0};
  std::atomic<int> next_worker{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure{};
};

void work(void* data) {
  Team& team = *static_cast<Team*>(data);
  const DefaultFloatMode float_mode;
  const int worker = team.next_worker++;
  try {
    for (int64_t task; !team.failed && (task = team.next_task++) < team.tasks;) {
      team.body(task, worker);
    }
  } catch (...) {
    if (!team.failed.exchange(true)) team.failure = std::current_exception();
  }
}

}  // namespace

void parallel_for(int64_t tasks, int threads, const std::function<void(int64_t, int)>& body) {
  Team team{tasks, body};
  // One thread or all of them: libgomp ends the pooled threads that a smaller team leaves out.
  if (tasks > 1 && threads > 1) {
    GOMP_parallel(work, &team, threads, 0);
  } else if (tasks > 0) {
    work(&team);
  }
  if (team.failure) std::rethrow_exception(team.failure);
}

}  // namespace npu_ops
