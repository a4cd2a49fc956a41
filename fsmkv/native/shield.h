/* Python runs a signal's handler on the main thread, between any two bytecodes, and an exception from it in
 * the middle of a step stops the engine. While that thread stands in for the progress thread, the signals whose
 * handlers usually raise are held back. All three functions are for the main thread. */
#pragma once

#include <stdbool.h>

void shield_raise(void);
bool shield_was_hit(void);
void shield_lower(void); /* sends again what was held back */
