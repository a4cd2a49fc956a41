/* The offers on the board, and the verbs that peers use on them: find, read and commit.
 *
 * The core decides what is here, and hears what became of it. This code only answers a message whose answer follows
 * from that, and leaves every other to the core. So it refuses nothing itself. `testing/board.py` says the same in
 * Python, for the exhaustive search. Nothing here needs the GIL, and all of it needs the board's lock. */
#pragma once

#include "workers.h"
#include "channels.h"

typedef struct {
    Channels channels; /* first, so that `answer` can get from one to the other */
    Workers *workers;
    Table by_key, by_number, readers;
    size_t max_readers; /* of which one link may have half */
    uint64_t seed, last_job;
    bool expects_a_message; /* a reader has just been answered, and has nothing else to do but ask again */
} Offers;

/* Finds the host memory of a cache, if it has any. That must outlast the offer and its jobs. */
typedef Layers *FindLayers(void *context, uint64_t cache);

/* These carry out the effects of the same names. `sources` and `want` are as on the wire. Those that can fail
 * return 0, EINVAL or ENOMEM. What names an offer, a turn or a reader that has gone does nothing. */
int offers_publish(Offers *offers, uint64_t number, Span key, uint64_t turns, Span sources, bool final, Span aux,
                   FindLayers *find, void *context);
int offers_extend(Offers *offers, uint64_t number, Span sources, bool final, Span aux);
void offers_admit(Offers *offers, uint64_t link, Span want);
void offers_dismiss(Offers *offers, uint64_t link, uint64_t pull);
void offers_close_turn(Offers *offers, uint64_t number, uint64_t turn, bool reopens);
int offers_forfeit(Offers *offers, uint64_t number, uint64_t rank, uint64_t ranks, uint64_t receiver, uint64_t peer);
void offers_unpublish(Offers *offers, uint64_t number);

void offers_init(Offers *offers);
void offers_clear(Offers *offers);
