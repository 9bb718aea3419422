// What a run did that a real card would have done otherwise.
#pragma once
#include "common.h"

INTERNAL bool guessed(const char *what);
INTERNAL void report(const char *kind, const char *text);
INTERNAL int lacks(const char *function, int error);
INTERNAL const char *last_lacking(void);
