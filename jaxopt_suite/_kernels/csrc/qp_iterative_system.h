// The system without a factor, by Jacobi-preconditioned conjugate gradients: the counterpart of
// `Form` in qp/_forms.py, which explains the limits.
#pragma once

#include "qp_system.h"

namespace jaxopt_suite::qp {

class IterativeSystem final : public System {
 public:
  IterativeSystem(const Matrix& P, const Matrix& C) : P_(P), C_(C), n_(P.rows()) {}

  // Without weights, this searches for negative curvature.
  bool factor(double scale, const double* diagonal, const double* weights, double, bool) override {
    scale_ = scale, diagonal_.assign(diagonal, diagonal + n_);
    weights_.assign(weights, weights ? weights + C_.rows() : weights), rows_.resize(weights_.size());
    for (auto* vector : {&inverse_, &residual_, &direction_, &image_}) vector->resize(n_);
    for (int64_t j = 0; j < n_; ++j) inverse_[j] = scale * P_.diagonal(j) + diagonal[j];
    if (weights)
      C_.for_each(
          [&](int64_t i, int64_t j, double value) { inverse_[j] += weights[i] * value * value; });
    for (double& entry : inverse_) entry = 1 / entry;
    if (weights) return true;
    std::vector<double> probe(n_);
    for (int64_t j = 0; j < n_; ++j) probe[j] = irregular(j) / std::sqrt(inverse_[j]);
    return iterate(probe.data(), 1e-6, std::min<int64_t>(4 * n_, 10'000));
  }

  void solve(double* x, const double* y, double* rows) override {
    if (y) C_.add_transposed(y, x);
    iterate(x, rows ? 1e-4 : 0.1, std::clamp<double>(steps_left, 0, 500));  // an ADMM step needs little
    if (rows) C_.multiply(x, rows);
    steps_left -= 2;  // for the products around a solve
  }

  double steps_left = kInf;

 private:
  // Returns whether all the curvature that it met was positive.
  bool iterate(double* x, double rtol, int64_t most) {
    double size = 0;
    for (int64_t j = 0; j < n_; ++j) {
      residual_[j] = x[j], direction_[j] = inverse_[j] * x[j], size += x[j] * direction_[j], x[j] = 0;
    }
    for (const double goal = rtol * rtol * size; size > goal && most-- > 0; --steps_left) {
      P_.multiply(direction_.data(), image_.data());
      for (int64_t j = 0; j < n_; ++j) image_[j] = scale_ * image_[j] + diagonal_[j] * direction_[j];
      if (!weights_.empty()) {
        C_.multiply(direction_.data(), rows_.data());
        for (size_t i = 0; i < rows_.size(); ++i) rows_[i] *= weights_[i];
        C_.add_transposed(rows_.data(), image_.data());
      }
      const double curvature = std::inner_product(image_.begin(), image_.end(), direction_.begin(), 0.0);
      if (!(curvature > 0)) return false;
      const double last = std::exchange(size, 0), length = last / curvature;
      for (int64_t j = 0; j < n_; ++j) {
        x[j] += length * direction_[j], residual_[j] -= length * image_[j];
        size += inverse_[j] * residual_[j] * residual_[j];
      }
      for (int64_t j = 0; j < n_; ++j)
        direction_[j] = inverse_[j] * residual_[j] + size / last * direction_[j];
    }
    return true;
  }

  const Matrix &P_, &C_;
  const int64_t n_;
  double scale_ = 0;
  std::vector<double> diagonal_, weights_, rows_, inverse_, residual_, direction_, image_;
};

}  // namespace jaxopt_suite::qp
