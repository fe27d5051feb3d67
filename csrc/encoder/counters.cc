#include "encoder/counters.h"

namespace model_modifier {

Counters counters;

}  // namespace model_modifier
