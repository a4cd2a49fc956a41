/* A thread that is woken for a message can wait milliseconds for a core that is copying. So for a short while
 * after this process sends one, its busy threads give way between stretches of work. */
#pragma once

#include <stdbool.h>

void expect_an_answer_within(double seconds);
void give_way(void);

/* Yields the core and returns true, if the time has not come and no recent yield has lost the core for long. */
bool spin_once(double until);
