/* An intrusive, circular, doubly linked list. A node that is in no list points at itself. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct List {
    struct List *previous, *next;
} List;

#define LIST_OWNER(node, Type, member) ((Type *)((char *)(node) - offsetof(Type, member)))

static inline void list_init(List *list) { list->previous = list->next = list; }

static inline bool list_is_empty(const List *list) { return list->next == list; }

static inline void list_remove(List *node) {
    node->previous->next = node->next;
    node->next->previous = node->previous;
    list_init(node);
}

/* `to` need not have been initialised. */
static inline void list_move_all(List *to, List *from) {
    list_init(to);
    if (list_is_empty(from)) return;
    *to = *from;
    to->next->previous = to->previous->next = to;
    list_init(from);
}

static inline void list_append(List *list, List *node) {
    node->previous = list->previous;
    node->next = list;
    list->previous->next = node;
    list->previous = node;
}
