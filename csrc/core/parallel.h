// The one place that starts threads.
#pragma once

#include <cstdint>
#include <functional>

namespace npu_ops {

// Calls body(task, worker) once for each task in [0, tasks), with worker in [0, threads). Tasks are
// handed out in order to whichever worker is free. The first exception is rethrown to the caller.
void parallel_for(int64_t tasks, int threads, const std::function<void(int64_t, int)>& body);

}  // namespace npu_ops
