// Which routes meet their time windows, for the CPU's and the GPU's split alike.
#pragma once

#include "kernels.h"

#ifdef __CUDACC__
#define SCHEDULE_INLINE __device__ __forceinline__
#else
#define SCHEDULE_INLINE inline __attribute__((always_inline))
#endif

namespace jaxopt_suite {

// A route that grows at its front, from its last customer back. Times count from the
// depot's opening, and the route leaves as late as spares it any waiting.
template <class T>
struct Schedule {
  T latest;  // start of the service at the front
  T travel;  // from there to the depot, with the services
  T finish;  // the earliest return that the windows' openings allow
  T span;    // `travel`, and the waiting that cannot be avoided

  SCHEDULE_INLINE explicit Schedule(const Stop<T>& last)
      : latest(last.depot_closes), travel(0), finish(0), span(0) {}

  // Returns false if this route is late, and so is every longer one.
  SCHEDULE_INLINE bool prepend(const Stop<T>& stop, bool is_last) {
    const T leg = is_last ? stop.to_depot : stop.to_next;
    travel += leg, span += leg, latest -= leg;
    if (stop.closes < latest) latest = stop.closes;
    if (stop.opens + travel > finish) finish = stop.opens + travel;
    if (finish - stop.closes > span) span = finish - stop.closes;
    return stop.opens <= latest;
  }

  SCHEDULE_INLINE bool can_start(const Stop<T>& front) const {
    return front.from_depot <= latest && front.from_depot + span <= front.max_duration;
  }
};

}  // namespace jaxopt_suite
