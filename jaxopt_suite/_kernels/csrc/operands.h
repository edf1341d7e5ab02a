// Checks the operands of the dynamic programs, for the CPU's and the GPU's handlers alike.
//
// Each `read` fills a batch and returns null, or returns what is wrong. None looks into a
// buffer, which may lie on a device. T must be the type of the first result.
#pragma once

#include "batches.h"
#include "handler.h"

namespace jaxopt_suite {

// _split.py describes these.
struct SplitOperands {
  ffi::AnyBuffer tour, cut_cost, earliest, time_used, time_left, stops, capacity, penalty;
  ffi::AnyBuffer demands, cost, marks;
  int64_t max_vehicles;
};

template <class T>
const char* read(const SplitOperands& in, SplitBatch<T>& batch) {
  if (in.tour.dimensions().size() != 2 || in.demands.dimensions().size() != 3) {
    return "split: the tours need 2 axes and the demands 3";
  }
  const auto real = in.cost.element_type();
  const int64_t tours = in.tour.dimensions()[0], n = in.tour.dimensions()[1];
  const int64_t scenarios = in.demands.dimensions()[1];
  const bool shared = in.demands.dimensions()[0] == 1;
  const bool timed = in.time_used.element_count() > 0;
  const bool windows = in.stops.element_count() > 0;
  const bool marks = in.marks.element_count() > 0;
  const bool integer = real == ffi::F32 && in.demands.element_type() == ffi::S32;
  if (!(has(in.tour, ffi::S32, {tours, n}) && has(in.cut_cost, real, {tours, n + 1}) &&
        has(in.earliest, ffi::S32, {tours, n}) &&
        has(in.time_used, real, {tours, timed ? n : 0}) &&
        has(in.time_left, real, {tours, timed ? n : 0}) && has(in.capacity, real, {tours}) &&
        has(in.stops, real, {tours, windows ? n : 0, int64_t(sizeof(Stop<T>) / sizeof(T))}) &&
        has(in.penalty, real, {tours}) &&
        has(in.demands, integer ? ffi::S32 : real, {shared ? 1 : tours, scenarios, n + 1}) &&
        has(in.cost, real, {tours, scenarios}) &&
        has(in.marks, ffi::U8, {tours, scenarios, marks ? n : 0}))) {
    return "split: the operands' shapes or types do not agree";
  }
  // Positions are held in floats.
  if (n < 1 || n >= (1 << 24) || in.max_vehicles < 0 || in.max_vehicles > n) {
    return "split: the number of customers or vehicles is out of range";
  }
  batch = {{n, data<int32_t>(in.tour), data<T>(in.cut_cost), data<int32_t>(in.earliest),
            timed ? data<T>(in.time_used) : nullptr, timed ? data<T>(in.time_left) : nullptr,
            windows ? static_cast<const Stop<T>*>(in.stops.untyped_data()) : nullptr, 0, 0,
            in.max_vehicles, scenarios, in.demands.untyped_data(), integer, data<T>(in.cost),
            marks ? data<uint8_t>(in.marks) : nullptr},
           tours,
           shared,
           data<T>(in.capacity),
           data<T>(in.penalty)};
  return nullptr;
}

// _minplus.py describes these.
struct MinplusOperands {
  ffi::AnyBuffer a, x, out, argmin;
};

template <class T>
const char* read(const MinplusOperands& in, MinplusBatch<T>& batch) {
  if (in.a.dimensions().size() != 3 || in.x.dimensions().size() != 3) {
    return "minplus: both operands need 3 axes";
  }
  const auto real = in.out.element_type();
  const int64_t matrices = in.a.dimensions()[0], depth = in.a.dimensions()[1];
  const int64_t columns = in.a.dimensions()[2], rows = in.x.dimensions()[1];
  const bool shared = in.x.dimensions()[0] == 1, track = in.argmin.element_count() > 0;
  if (!(has(in.a, real, {matrices, depth, columns}) &&
        has(in.x, real, {shared ? 1 : matrices, rows, depth}) &&
        has(in.out, real, {matrices, rows, columns}) &&
        has(in.argmin, ffi::S32, {matrices, rows, track ? columns : 0}))) {
    return "minplus: the operands' shapes or types do not agree";
  }
  batch = {{rows, depth, columns, columns, data<T>(in.x), data<T>(in.a), data<T>(in.out),
            track ? data<int32_t>(in.argmin) : nullptr},
           matrices,
           shared};
  return nullptr;
}

// _inventory.py describes these.
struct InventoryOperands {
  ffi::AnyBuffer settings, demands, detours, slacks, cost, option;
};

template <class T>
const char* read(const InventoryOperands& in, InventoryBatch<T>& batch) {
  if (in.cost.dimensions().size() != 1 || in.detours.dimensions().size() != 3) {
    return "inventory: the costs need 1 axis and the detours 3";
  }
  const auto real = in.cost.element_type();
  const int64_t scenarios = in.cost.dimensions()[0];
  const int64_t days = in.detours.dimensions()[1], options = in.detours.dimensions()[2];
  const bool track = in.option.element_count() > 0;
  const auto fits = [&](const ffi::AnyBuffer& buffer, auto... shape) {
    return has(buffer, real, {1, shape...}) || has(buffer, real, {scenarios, shape...});
  };
  if (!(fits(in.settings, int64_t{kSettings}) && fits(in.demands, days) &&
        fits(in.detours, days, options) && fits(in.slacks, days, options) &&
        has(in.option, ffi::S32, {scenarios, track ? days : 0}))) {
    return "inventory: the operands' shapes or types do not agree";
  }
  // Both are held in floats.
  if (days >= (1 << 24) || options >= (1 << 24)) {
    return "inventory: the number of days or options is out of range";
  }
  const auto rows = [](const ffi::AnyBuffer& buffer, int64_t columns) {
    return Rows<T>{data<T>(buffer), buffer.dimensions()[0] == 1 ? 0 : columns};
  };
  batch = {{scenarios, days, options, rows(in.settings, kSettings), rows(in.demands, days),
            rows(in.detours, days * options), rows(in.slacks, days * options), data<T>(in.cost),
            track ? data<int32_t>(in.option) : nullptr}};
  return nullptr;
}

}  // namespace jaxopt_suite
