// The one kernel outside src/kernels.
#include "comm/stamp.cu"  // NOLINT(bugprone-suspicious-include)
