// Capturing streams into CUDA graphs.
#pragma once
#include "common.h"

INTERNAL bool is_capturing(void *stream);
