#include "offers.h"
#include "crc.h"

/* The bounds of `entities/messages.py`. A message beyond them is left to the core, which refuses it. */
enum { MAX_RANKS = 1 << 16, MAX_LAYERS = 1024, MAX_CACHES = 256, MAX_PORTIONS = 1024, MAX_TURNS = 1024, MAX_SENDS = 16 };
static const uint64_t MAX_NUMBER = INT64_MAX, MAX_TOKEN = 1ull << 48, MAX_AXIS = INT32_MAX, NO_END = UINT64_MAX;

static const uint64_t FIRST_JOB = (1ull << 52) + 1; /* odd, and beyond the core's own numbers */
static const uint64_t EVERY_PEER = UINT64_MAX;
static const size_t MAX_BLOCK_BYTES_A_SEND = 16 << 20;

typedef struct {
    uint64_t count, *values;
} Numbers;

/* One cache of an offer, as `PublishedExtent` has it: tokens for its readers to hear, and the rows that may be sent. */
typedef struct {
    uint64_t cache, start, end, origin, first;
    Numbers marks, ends;
    Blob *blocks, *name;
    Layers *layers;
} Extent;

typedef struct {
    uint64_t ranks; /* of the server that has it, or 0 */
    uint64_t receiver, taken, committed, generation, since;
    bool is_closed;
    uint8_t *places; /* a bit for each rank that has come */
} Turn;

typedef struct {
    Entry by_key, by_number;
    uint64_t number;
    Blob *key, *aux;
    bool is_final;
    uint64_t absent; /* a peer that has backed out, whose Wants go to the core; after a second, EVERY_PEER */
    uint64_t turn_count, turns_begun, turns_complete;
    Turn *turns;
    List readers;
    List evicted; /* readers of turns that have closed, which the core may still take for contenders */
    uint64_t extent_count;
    Extent extents[];
} Offer;

typedef struct {
    uint64_t pull, rank, ranks, moves, receiver;
    Span key;
    bool follows;
} Want;

typedef struct {
    Entry by_pull;
    List in_offer;
    Offer *offer;
    Turn *turn; /* NULL if the offer is kept */
    uint64_t link, pull, rank, ranks;
    bool follows, is_admitted;
    uint64_t sends[MAX_SENDS];
    size_t known[]; /* how much of each extent's blocks it has been sent */
} Reader;

/* Looking things up. */

static uint64_t hash_of_key(Span key) { return mix(crc_extend(0, key.at, key.size)); }

/* The peer chooses the number, and must not be able to choose its bucket. */
static uint64_t hash_of_pull(const Offers *offers, uint64_t link, uint64_t pull) {
    return mix(mix(offers->seed ^ link) + pull);
}

static Offer *offer_named(Offers *offers, Span key) {
    uint64_t hash = hash_of_key(key);
    FOR_EACH_WITH_HASH(entry, &offers->by_key, hash) {
        Offer *offer = LIST_OWNER(entry, Offer, by_key);
        if (spans_are_equal(key, (Span){offer->key->bytes, offer->key->size})) return offer;
    }
    return NULL;
}

static Offer *offer_numbered(Offers *offers, uint64_t number) {
    Entry *entry = table_find_number(&offers->by_number, number);
    return entry ? LIST_OWNER(entry, Offer, by_number) : NULL;
}

static Reader *reader_of(Offers *offers, uint64_t link, uint64_t pull) {
    uint64_t hash = hash_of_pull(offers, link, pull);
    FOR_EACH_WITH_HASH(entry, &offers->readers, hash) {
        Reader *reader = LIST_OWNER(entry, Reader, by_pull);
        if (reader->link == link && reader->pull == pull) return reader;
    }
    return NULL;
}

static Reader *reader_at(List *node) { return LIST_OWNER(node, Reader, in_offer); }

static void unlist_reader(Offers *offers, Reader *reader) {
    Channel *channel = channel_find(&offers->channels, reader->link);
    if (channel && channel->readers) channel->readers--; /* The link may have been dialled again. */
    table_remove(&offers->readers, &reader->by_pull);
    list_remove(&reader->in_offer);
}

static void drop_reader(Offers *offers, Reader *reader) {
    unlist_reader(offers, reader);
    free(reader);
}

static bool was_evicted(Offer *offer, uint64_t link, uint64_t pull) {
    for (List *node = offer->evicted.next; node != &offer->evicted; node = node->next)
        if (reader_at(node)->link == link && reader_at(node)->pull == pull) return true;
    return false;
}

static void forget_evicted(Offer *offer, const Turn *turn) {
    for (List *node = offer->evicted.next, *next; node != &offer->evicted; node = next) {
        next = node->next;
        if (reader_at(node)->turn != turn) continue;
        list_remove(node);
        free(reader_at(node));
    }
}

static void free_offer(Offer *offer) {
    for (uint64_t index = 0; index < offer->extent_count; index++) {
        blob_release(offer->extents[index].blocks);
        blob_release(offer->extents[index].name);
        free(offer->extents[index].marks.values);
        free(offer->extents[index].ends.values);
    }
    for (uint64_t index = 0; index < offer->turn_count; index++) {
        forget_evicted(offer, &offer->turns[index]);
        free(offer->turns[index].places);
    }
    free(offer->turns);
    blob_release(offer->key);
    blob_release(offer->aux);
    free(offer);
}

static void drop_offer(Offers *offers, Offer *offer) {
    while (!list_is_empty(&offer->readers)) drop_reader(offers, reader_at(offer->readers.next));
    table_remove(&offers->by_key, &offer->by_key);
    table_remove(&offers->by_number, &offer->by_number);
    free_offer(offer);
}

/* Turns. */

static bool has_come(const Turn *turn, uint64_t rank) { return turn->places[rank / 8] >> rank % 8 & 1; }

static bool is_complete(const Turn *turn) { return turn->ranks && turn->committed == turn->ranks; }

static bool lacks(const Turn *turn, const Want *want) {
    return turn->ranks == want->ranks && !has_come(turn, want->rank);
}

/* A group's own turn; for another rank, the oldest that has its server's size and lacks it; or else a vacant one. */
static Turn *turn_for(Offer *offer, const Want *want) {
    Turn *oldest = NULL, *vacant = NULL;
    for (Turn *turn = offer->turns; turn < offer->turns + offer->turn_count; turn++) {
        if (!turn->ranks) {
            if (!vacant && !turn->is_closed) vacant = turn;
        } else if (!is_complete(turn) && turn->receiver == want->receiver && (want->receiver || lacks(turn, want))) {
            if (!oldest || turn->since < oldest->since) oldest = turn;
        }
    }
    return oldest ? oldest : vacant;
}

static bool take_place(Offer *offer, Turn *turn, const Want *want) {
    if (!turn->ranks) {
        if (!(turn->places = calloc(want->ranks / 8 + 1, 1))) return false;
        turn->ranks = want->ranks, turn->receiver = want->receiver, turn->since = offer->turns_begun++;
    }
    if (lacks(turn, want)) {
        turn->places[want->rank / 8] |= (uint8_t)(1 << want->rank % 8);
        turn->taken++;
    }
    return true;
}

static void vacate(Turn *turn) {
    free(turn->places);
    *turn = (Turn){.generation = turn->generation, .is_closed = turn->is_closed};
}

/* Answers. */

static void put_sized(Channels *channels, Channel *channel, unsigned lead, uint64_t value, size_t bytes) {
    char packed[1 + sizeof value] = {(char)lead};
    for (size_t index = bytes; index; index--, value >>= 8) packed[index] = (char)value;
    channel_put(channels, channel, (Span){packed, 1 + bytes});
}

static void put_byte(Channels *channels, Channel *channel, unsigned byte) { put_sized(channels, channel, byte, 0, 0); }

static void put_number(Channels *channels, Channel *channel, uint64_t value) {
    if (value < 0x80)
        put_byte(channels, channel, (unsigned)value);
    else
        put_sized(channels, channel, NUMBER_64 - !(value >> 32), value, value >> 32 ? 8 : 4);
}

static void put_blob(Channels *channels, Channel *channel, unsigned lead, Blob *blob, size_t offset) {
    put_sized(channels, channel, lead, blob->size - offset, 4);
    channel_share(channels, channel, blob, offset);
}

/* Tells a reader how the offer stands, leaving out the blocks that it knows. */
static void grant(Channels *channels, Channel *channel, Reader *reader, bool is_first) {
    const Offer *offer = reader->offer;
    channel_begin(channels, channel);
    channel_put(channels, channel, span_of("\x95\xa5" "Grant"));
    put_number(channels, channel, reader->pull);
    put_sized(channels, channel, ARRAY_16, offer->extent_count, 2);
    for (uint64_t index = 0; index < offer->extent_count; index++) {
        const Extent *extent = &offer->extents[index];
        put_byte(channels, channel, FIXED_ARRAY + 6);
        put_number(channels, channel, extent->cache);
        put_blob(channels, channel, BINARY_32, extent->blocks, reader->known[index]);
        reader->known[index] = extent->blocks->size;
        put_number(channels, channel, extent->start);
        if (extent->end == NO_END)
            put_byte(channels, channel, NIL);
        else
            put_number(channels, channel, extent->end);
        put_sized(channels, channel, ARRAY_16, extent->marks.count, 2);
        for (uint64_t view = 0; view < extent->marks.count; view++)
            put_number(channels, channel, extent->marks.values[view]);
        put_blob(channels, channel, TEXT_32, extent->name, is_first ? 0 : extent->name->size);
    }
    put_byte(channels, channel, offer->is_final ? TRUE_BYTE : FALSE_BYTE);
    put_blob(channels, channel, BINARY_32, offer->aux, is_first || offer->is_final ? 0 : offer->aux->size);
    channel_end(channels, channel);
}

static bool is_whole(const Unpacker *message) { return !message->has_failed && !message->rest.size; }

/* Find. */

static bool unpack_want(Unpacker *message, Want *want) {
    want->pull = unpack_number(message, 0, MAX_NUMBER);
    want->key = unpack_text(message);
    want->rank = unpack_number(message, 0, MAX_RANKS - 1);
    want->ranks = unpack_number(message, want->rank + 1, MAX_RANKS);
    want->follows = unpack_flag(message);
    want->moves = unpack_number(message, 0, MAX_NUMBER);
    want->receiver = unpack_number(message, 0, MAX_NUMBER);
    unpack_flag(message); /* whether it waits, which matters only if it is not found */
    return is_whole(message);
}

/* A rank whose turn is closed takes its place there, so that it takes no other. The core tells it why. */
static bool find(Offers *offers, Channel *channel, Offer *offer, const Want *want, bool is_admitted) {
    Turn *turn = turn_for(offer, want);
    if (reader_of(offers, channel->link, want->pull)) return false;
    if (offer->turn_count && !(turn && (turn->is_closed || !turn->ranks || lacks(turn, want)))) return false;
    Reader *reader = calloc(1, sizeof(Reader) + offer->extent_count * sizeof(size_t));
    if (!reader || (turn && !take_place(offer, turn, want))) {
        free(reader);
        return false;
    }
    NOTIFY(&offers->channels, channel, FOUND, 0, channel->link, want->pull, offer->number,
           turn ? (uint64_t)(turn - offer->turns) : 0, turn ? turn->generation : 0, want->rank, want->ranks,
           want->receiver, want->moves, is_admitted);
    if (turn && turn->is_closed) {
        offers->channels.is_urgent = true;
        free(reader);
        return true;
    }
    *reader = (Reader){.offer = offer, .turn = turn, .link = channel->link, .pull = want->pull, .rank = want->rank,
                       .ranks = want->ranks, .follows = want->follows, .is_admitted = is_admitted};
    list_append(&offer->readers, &reader->in_offer);
    table_add(&offers->readers, &reader->by_pull, hash_of_pull(offers, reader->link, reader->pull));
    offers->expects_a_message = ++channel->readers == 1 && offer->is_final;
    grant(&offers->channels, channel, reader, true);
    return true;
}

/* One that has moved may have a place by another link, of which only the core knows. */
static bool on_want(Offers *offers, Channel *channel, Unpacker *message) {
    Want want;
    Offer *offer = unpack_want(message, &want) ? offer_named(offers, want.key) : NULL;
    if (!offer || !channel->peer || want.moves) return false;
    if (offer->absent == channel->peer || offer->absent == EVERY_PEER) return false;
    bool has_room = offers->readers.count < offers->max_readers && channel->readers < offers->max_readers / 2;
    return has_room && find(offers, channel, offer, &want, false);
}

/* A repeat goes to the inbox, where it counts against its link. Else a flood of them would never be held back. */
static bool on_follow(Offers *offers, Channel *channel, Unpacker *message) {
    Reader *reader = reader_of(offers, channel->link, unpack_number(message, 0, MAX_NUMBER));
    if (!reader || !is_whole(message) || reader->follows) return false;
    if (reader->offer->extents[0].marks.count) grant(&offers->channels, channel, reader, false);
    return reader->follows = true;
}

/* One that is not yet served has no number, and could be any. */
static void note_absence(Offer *offer, uint64_t peer) {
    offer->absent = peer && (!offer->absent || offer->absent == peer) ? peer : EVERY_PEER;
}

static bool on_decline(Offers *offers, Channel *channel, Unpacker *message) {
    Offer *offer = offer_named(offers, unpack_text(message));
    if (offer) note_absence(offer, channel->peer);
    return false;
}

/* Read. */

/* `plan_complete` judges it. */
static void unpack_spacing(Unpacker *message, Plan *plan) {
    uint64_t *fields[] = {&plan->run, &plan->own.stride, &plan->own.step,
                          &plan->other.start, &plan->other.stride, &plan->other.step};
    if (!(plan->is_spaced = !unpack_nil(message))) return;
    unpack_array(message, 6, 6);
    for (int index = 0; index < 6; index++) *fields[index] = unpack_number(message, 0, MAX_NUMBER);
}

/* The peer names only views, heads and rows. The blocks are the offer's own, so it can be sent no others. */
static bool unpack_portion(const Offer *offer, Unpacker *message, Plan *plan, Side *side, size_t *block_bytes) {
    int axes[SEGMENT_AXES];
    unpack_array(message, 9, 9);
    const Extent *extent = &offer->extents[unpack_number(message, 0, offer->extent_count - 1)];
    if (!(plan->layers = extent->layers)) return false;
    plan->view_count = unpack_array(message, 1, plan->layers->count);
    if (!plan->view_count || !(plan->views = malloc(plan->view_count * sizeof(uint32_t)))) return false;
    uint64_t written = MAX_TOKEN;
    for (uint64_t index = 0; index < plan->view_count; index++) {
        plan->views[index] = (uint32_t)unpack_number(message, 0, plan->layers->count - 1);
        written = least(written, extent->ends.values[plan->views[index] % extent->ends.count]);
    }
    plan->head = unpack_number(message, 0, MAX_AXIS);
    plan->heads = unpack_number(message, 1, MAX_AXIS);
    plan->own.start = unpack_number(message, extent->first, MAX_TOKEN);
    plan->end = unpack_number(message, plan->own.start + 1, written);
    plan->other.block_rows = unpack_number(message, 1, MAX_AXIS);
    unpack_array(message, SEGMENT_AXES, SEGMENT_AXES);
    for (int index = 0; index < SEGMENT_AXES; index++) axes[index] = (int)unpack_number(message, 0, SEGMENT_AXES - 1);
    unpack_spacing(message, plan);
    if (message->has_failed) return false;

    uint64_t block_rows = plan->layers->shape[TOKEN_AXIS];
    uint64_t first = (plan->own.start - extent->origin) / block_rows * sizeof(uint32_t);
    uint64_t end = ((plan->end - 1 - extent->origin) / block_rows + 1) * sizeof(uint32_t);
    if (end > extent->blocks->size || (*block_bytes += end - first) > MAX_BLOCK_BYTES_A_SEND) return false;
    return !plan_complete(plan, extent->blocks->bytes + first, end - first, axes, &side->bytes);
}

static bool start_send(Offers *offers, const Channel *channel, Reader *reader, Job *job) {
    Workers *workers = offers->workers;
    pthread_mutex_lock(&workers->jobs.lock);
    Stream *stream = streams_find(&workers->streams, channel->stream);
    uint64_t *slot = reader->sends, *end = slot + MAX_SENDS;
    while (slot < end && *slot && jobs_find(&workers->jobs, *slot)) slot++;
    if (stream && slot < end) {
        *slot = job->number;
        jobs_add(&workers->jobs, job);
        streams_submit(&workers->streams, stream, job);
    }
    pthread_mutex_unlock(&workers->jobs.lock);
    return stream && slot < end;
}

static size_t bytes_held_by(const Job *job) {
    size_t bytes = sizeof(Job) + job->source.count * sizeof(Plan);
    for (const Plan *plan = job->source.plans; plan < job->source.plans + job->source.count; plan++)
        bytes += (plan->view_count + plan_blocks(plan)) * sizeof(uint32_t);
    return bytes;
}

/* Each send has its own list of blocks, so a peer with many pulls, that fetches and never reads, could take all
 * memory. They are a backlog too. To weigh them takes a walk, which is made only now and then. */
static void limit_sends(Offers *offers, Channel *channel, size_t more_bytes) {
    Workers *workers = offers->workers;
    if ((channel->unweighed_bytes += more_bytes) < offers->channels.max_unheard_bytes) return;
    size_t bytes = channel->unweighed_bytes = 0;
    pthread_mutex_lock(&workers->jobs.lock);
    Stream *stream = streams_find(&workers->streams, channel->stream);
    for (List *node = stream ? stream->jobs.next : NULL; node && node != &stream->jobs; node = node->next) {
        const Job *job = LIST_OWNER(node, Job, in_stream);
        if (job->source.is_borrowed) bytes += bytes_held_by(job);
    }
    pthread_mutex_unlock(&workers->jobs.lock);
    if (bytes > offers->channels.max_backlog_bytes) channel_cut_off_unread(&offers->channels, channel, bytes);
}

static bool on_fetch(Offers *offers, Channel *channel, Unpacker *message) {
    Reader *reader = reader_of(offers, channel->link, unpack_number(message, 0, MAX_NUMBER));
    uint64_t tag = unpack_number(message, 0, MAX_NUMBER), count = unpack_array(message, 1, MAX_PORTIONS);
    uint64_t number = offers->last_job + 2;
    Job *job = reader && count && channel->stream >= 0 ? job_create(number) : NULL;
    if (!job) return false;
    Side *side = &job->source;
    size_t block_bytes = 0;
    bool is_valid = (side->plans = calloc(count, sizeof(Plan)));
    side->is_borrowed = true;
    while (is_valid && side->count < count)
        is_valid = unpack_portion(reader->offer, message, &side->plans[side->count++], side, &block_bytes);
    job->tag = tag, job->bytes = side->bytes;
    size_t held_bytes = is_valid ? bytes_held_by(job) : 0; /* Once it has started, it may be freed at any time. */
    if (!(is_valid && is_whole(message) && start_send(offers, channel, reader, job))) {
        side_release(side);
        free(job);
        return false;
    }
    offers->last_job = number;
    NOTIFY(&offers->channels, channel, SENDING, held_bytes, channel->link, reader->pull, reader->offer->number, number);
    limit_sends(offers, channel, held_bytes);
    return true;
}

/* Commit. A reader leaves the board with its offer, so one that is still here read blocks that were held.
 * Locks order those reads before the blocks' reuse on any processor: the jobs', the socket's, and the board's. */

static bool on_confirm(Offers *offers, Channel *channel, Unpacker *message) {
    Channels *channels = &offers->channels;
    Reader *reader = reader_of(offers, channel->link, unpack_number(message, 0, MAX_NUMBER));
    uint64_t nbytes = unpack_number(message, 0, MAX_NUMBER);
    if (!reader || !is_whole(message) || !reader->offer->is_final) return false;
    Offer *offer = reader->offer;
    Turn *turn = reader->turn;
    NOTIFY(channels, channel, COMMITTED, 0, channel->link, reader->pull, offer->number,
           turn ? (uint64_t)(turn - offer->turns) : 0, turn ? turn->generation : 0, reader->rank, reader->ranks, nbytes);
    channel_begin(channels, channel);
    channel_put(channels, channel, span_of("\x92\xa9" "Confirmed"));
    put_number(channels, channel, reader->pull);
    channel_end(channels, channel);
    drop_reader(offers, reader);
    offers->expects_a_message = !channel->readers;
    if (turn && ++turn->committed == turn->ranks && ++offer->turns_complete == offer->turn_count)
        drop_offer(offers, offer);
    return true;
}

static bool answer(Channels *channels, Channel *channel, Span tag, uint64_t fields, Unpacker *rest) {
    static const struct {
        const char *tag;
        uint64_t fields;
        bool (*answer)(Offers *, Channel *, Unpacker *);
    } verbs[] = {
        {"Want", 8, on_want}, {"Confirm", 2, on_confirm}, {"Fetch", 3, on_fetch},
        {"Follow", 1, on_follow}, {"Decline", 2, on_decline},
    };
    for (size_t index = 0; index < sizeof verbs / sizeof *verbs; index++)
        if (fields == verbs[index].fields && spans_are_equal(tag, span_of(verbs[index].tag)))
            return verbs[index].answer((Offers *)channels, channel, rest);
    return false;
}

/* What the core decides. */

static bool unpack_numbers(Numbers *numbers, Unpacker *from, uint64_t fewest) {
    uint64_t count = unpack_array(from, fewest, MAX_LAYERS);
    if (count > numbers->count) {
        free(numbers->values);
        if (!(numbers->values = malloc(count * sizeof(uint64_t)))) return false;
    }
    numbers->count = count;
    for (uint64_t index = 0; index < count; index++) numbers->values[index] = unpack_number(from, 0, MAX_NUMBER);
    return true;
}

static int unpack_extents(Offer *offer, Unpacker *sources) {
    for (Extent *extent = offer->extents; extent < offer->extents + offer->extent_count; extent++) {
        unpack_array(sources, 9, 9);
        extent->cache = unpack_number(sources, 0, MAX_NUMBER);
        if (!(extent->blocks = blob_append(extent->blocks, unpack_binary(sources)))) return ENOMEM;
        extent->start = unpack_number(sources, 0, MAX_TOKEN);
        extent->end = unpack_nil(sources) ? NO_END : unpack_number(sources, 0, MAX_TOKEN);
        if (!unpack_numbers(&extent->marks, sources, 0)) return ENOMEM;
        Span name = unpack_text(sources);
        if (!extent->name && !(extent->name = blob_append(NULL, name))) return ENOMEM;
        extent->origin = unpack_number(sources, 0, MAX_TOKEN);
        extent->first = unpack_number(sources, extent->origin, MAX_TOKEN);
        if (!unpack_numbers(&extent->ends, sources, 1)) return ENOMEM;
    }
    return is_whole(sources) ? 0 : EINVAL;
}

int offers_publish(Offers *offers, uint64_t number, Span key, uint64_t turns, Span sources, bool final, Span aux,
                   FindLayers *find_layers, void *context) {
    Unpacker listed = {.rest = sources};
    uint64_t count = unpack_array(&listed, 1, MAX_CACHES);
    if (!count || turns > MAX_TURNS || offer_named(offers, key) || offer_numbered(offers, number)) return EINVAL;
    Offer *offer = calloc(1, sizeof(Offer) + count * sizeof(Extent));
    if (!offer) return ENOMEM;
    offer->number = number, offer->is_final = final, offer->extent_count = count;
    offer->key = blob_append(NULL, key), offer->aux = blob_append(NULL, aux);
    if ((offer->turns = calloc(turns + 1, sizeof(Turn)))) offer->turn_count = turns;
    list_init(&offer->readers);
    list_init(&offer->evicted);
    int error = offer->key && offer->aux && offer->turns ? unpack_extents(offer, &listed) : ENOMEM;
    if (error) {
        free_offer(offer);
        return error;
    }
    for (uint64_t index = 0; index < count; index++)
        offer->extents[index].layers = find_layers(context, offer->extents[index].cache);
    table_add(&offers->by_key, &offer->by_key, hash_of_key(key));
    table_add_number(&offers->by_number, &offer->by_number, number);
    return 0;
}

int offers_extend(Offers *offers, uint64_t number, Span sources, bool final, Span aux) {
    Offer *offer = offer_numbered(offers, number);
    if (!offer) return 0;
    Unpacker listed = {.rest = sources};
    unpack_array(&listed, offer->extent_count, offer->extent_count);
    if ((offer->is_final = final)) {
        blob_release(offer->aux);
        offer->aux = blob_append(NULL, aux);
    }
    int error = offer->aux ? unpack_extents(offer, &listed) : ENOMEM;
    if (error) drop_offer(offers, offer);
    if (error) return error;
    for (List *node = offer->readers.next; node != &offer->readers; node = node->next) {
        Channel *channel = channel_find(&offers->channels, reader_at(node)->link);
        if (!channel || !(final || reader_at(node)->follows)) continue;
        grant(&offers->channels, channel, reader_at(node), false);
        channel_flush(&offers->channels, channel);
    }
    return 0;
}

/* A pull is granted once. Its receiver would take a second first grant for more blocks. */
void offers_admit(Offers *offers, uint64_t link, Span payload) {
    Unpacker message = {.rest = payload};
    Want want;
    unpack_array(&message, 9, 9);
    unpack_text(&message);
    Offer *offer = unpack_want(&message, &want) ? offer_named(offers, want.key) : NULL;
    Channel *channel = channel_find(&offers->channels, link);
    if (!offer || !channel || was_evicted(offer, link, want.pull)) return;
    if (find(offers, channel, offer, &want, true)) channel_flush(&offers->channels, channel);
}

void offers_dismiss(Offers *offers, uint64_t link, uint64_t pull) {
    Reader *reader = reader_of(offers, link, pull);
    if (!reader) return;
    Turn *turn = reader->turn;
    if (turn) turn->places[reader->rank / 8] &= (uint8_t)~(1 << reader->rank % 8);
    if (turn && !--turn->taken) vacate(turn);
    drop_reader(offers, reader);
}

static void close_turn(Offers *offers, Offer *offer, Turn *turn) {
    for (List *node = offer->readers.next, *next; node != &offer->readers; node = next) {
        next = node->next;
        Reader *reader = reader_at(node);
        if (reader->turn != turn) continue;
        unlist_reader(offers, reader);
        if (reader->is_admitted)
            list_append(&offer->evicted, node);
        else
            free(reader);
    }
    turn->is_closed = true;
}

void offers_close_turn(Offers *offers, uint64_t number, uint64_t index, bool reopens) {
    Offer *offer = offer_numbered(offers, number);
    if (!offer || index >= offer->turn_count) return;
    Turn *turn = &offer->turns[index];
    if (!turn->is_closed) forget_evicted(offer, turn); /* The core has heard of a later reader, and so of those. */
    close_turn(offers, offer, turn);
    if (!reopens) return;
    offer->turns_complete -= is_complete(turn);
    turn->is_closed = false;
    turn->generation++;
    vacate(turn);
}

int offers_forfeit(Offers *offers, uint64_t number, uint64_t rank, uint64_t ranks, uint64_t receiver, uint64_t peer) {
    if (rank >= ranks || ranks > MAX_RANKS) return EINVAL;
    const Want want = {.rank = rank, .ranks = ranks, .receiver = receiver};
    Offer *offer = offer_numbered(offers, number);
    Turn *turn = offer ? turn_for(offer, &want) : NULL;
    if (turn && !take_place(offer, turn, &want)) return ENOMEM;
    if (offer) note_absence(offer, peer);
    if (turn) {
        close_turn(offers, offer, turn);
        NOTIFY(&offers->channels, NULL, FORFEITED, 0, number, (uint64_t)(turn - offer->turns), turn->generation);
    } else {
        NOTIFY(&offers->channels, NULL, FORFEITED, 0, number);
    }
    return 0;
}

void offers_unpublish(Offers *offers, uint64_t number) {
    Offer *offer = offer_numbered(offers, number);
    if (offer) drop_offer(offers, offer);
    NOTIFY(&offers->channels, NULL, UNPUBLISHED, 0, number);
}

void offers_init(Offers *offers) {
    channels_init(&offers->channels);
    offers->channels.answer = answer;
    offers->last_job = FIRST_JOB - 2;
}

static void drop_entry(void *offers, Entry *entry) { drop_offer(offers, LIST_OWNER(entry, Offer, by_number)); }

void offers_clear(Offers *offers) {
    table_clear(&offers->by_number, drop_entry, offers);
    table_clear(&offers->by_key, NULL, NULL);
    table_clear(&offers->readers, NULL, NULL);
    channels_clear(&offers->channels);
}
