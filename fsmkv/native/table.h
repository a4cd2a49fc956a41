/* An intrusive hash table. Whoever looks an entry up compares the keys of those that share its hash. */
#pragma once

#include <stdint.h>
#include <stdlib.h>

typedef struct Entry {
    struct Entry *next;
    uint64_t hash;
} Entry;

typedef struct {
    Entry **buckets, *only_bucket; /* the latter until there is memory for more */
    size_t size, count;
} Table;

static inline uint64_t mix(uint64_t word) {
    word = (word ^ word >> 32) * 0x9e3779b97f4a7c15;
    word = (word ^ word >> 29) * 0x9e3779b97f4a7c15;
    return word ^ word >> 32;
}

static inline Entry **bucket_of(Table *table, uint64_t hash) {
    return table->size ? &table->buckets[hash & (table->size - 1)] : &table->only_bucket;
}

#define FOR_EACH_WITH_HASH(entry, table, wanted) \
    for (Entry *entry = *bucket_of(table, wanted); entry; entry = entry->next) \
        if (entry->hash == (wanted))

static inline void table_link(Table *table, Entry *entry) {
    Entry **bucket = bucket_of(table, entry->hash);
    entry->next = *bucket;
    *bucket = entry;
}

/* With no memory to grow, it only gets slower. */
static inline void table_add(Table *table, Entry *entry, uint64_t hash) {
    Table grown = {.size = table->size ? 2 * table->size : 16, .count = table->count};
    if (table->count >= table->size && (grown.buckets = calloc(grown.size, sizeof(Entry *)))) {
        for (size_t index = 0; index < (table->size ? table->size : 1); index++)
            for (Entry *moved = *bucket_of(table, index), *next; moved; moved = next) {
                next = moved->next;
                table_link(&grown, moved);
            }
        free(table->buckets);
        *table = grown;
    }
    entry->hash = hash;
    table_link(table, entry);
    table->count++;
}

/* `mix` is one to one, so where the key is a number there is nothing to compare. */
static inline void table_add_number(Table *table, Entry *entry, uint64_t number) { table_add(table, entry, mix(number)); }

static inline Entry *table_find_number(Table *table, uint64_t number) {
    uint64_t hash = mix(number);
    FOR_EACH_WITH_HASH(entry, table, hash) return entry;
    return NULL;
}

static inline void table_remove(Table *table, Entry *entry) {
    Entry **place = bucket_of(table, entry->hash);
    while (*place != entry) place = &(*place)->next;
    *place = entry->next;
    table->count--;
}

/* `destroy` must remove the entry. */
static inline void table_clear(Table *table, void (*destroy)(void *owner, Entry *entry), void *owner) {
    for (size_t index = 0; table->count; index++)
        while (*bucket_of(table, index)) destroy(owner, *bucket_of(table, index));
    free(table->buckets);
    *table = (Table){0};
}
