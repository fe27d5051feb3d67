// Below the op's entry points, errors are exceptions: a StatusError, or std::invalid_argument for InvalidArgument.
#pragma once

#include "absl/status/status.h"
#include "description/require.h"

namespace model_modifier {

struct StatusError {
  absl::Status status;
};

inline void Check(const absl::Status& status) {
  if (!status.ok()) throw StatusError{status};
}

}  // namespace model_modifier
