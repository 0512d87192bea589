/* Looking at the objects in this user's shared-memory folder from outside. Looking takes no lock,
 * counts as no participant and pins no slot, writes nothing, and makes no CUDA call. The figures
 * are read one by one while the job runs, so they need not be of one instant. */
#ifndef WEIGHTCAST_INSPECT_H
#define WEIGHTCAST_INSPECT_H

#include "subscriber.h"

/* The library allocates these structs, so they may grow. */

typedef struct wcast_reader_stats {
    const struct wcast_reader_stats *next;
    int32_t pid; /* in the reader's own PID namespace */
    wcast_route route;
    uint64_t version;              /* the last that it read */
    uint64_t lag;                  /* in versions */
    uint32_t pins;                 /* slots that it keeps, here or in the mirror that it reads */
    uint64_t oldest_pinned;        /* a version, or 0 */
    char role[WCAST_MAX_ROLE + 1]; /* empty for one that is no subscriber */
} wcast_reader_stats;

/* Another host, by its last report to the channel's remote. */
typedef struct wcast_host_stats {
    const struct wcast_host_stats *next;
    char name[64];     /* as the host calls itself; any bytes */
    uint64_t version;  /* the newest of the channel's run that has reached it, or 0 */
    uint32_t readers;  /* its subscribers, of any role */
    uint64_t lag;      /* in versions: of its slowest subscriber, or with none of the host */
    bool alive;        /* its reports still change */
    int64_t silent_ns; /* since one last did */
} wcast_host_stats;

typedef struct wcast_channel_stats {
    uint64_t version;
    int64_t step;
    size_t tensors;
    uint32_t slots;
    size_t slot_bytes;
    const char *gpu;      /* the UUID of the GPU that has the slots; NULL for the host */
    uint64_t publishes;   /* the next two are totals over these */
    int64_t publish_ns;   /* from taking a slot to the commit */
    int64_t slot_wait_ns; /* waiting for a slot */
    double publish_rate;  /* per second, from the first publish to the last */
    int64_t age_ns;       /* of the newest version */
    const wcast_reader_stats *readers; /* a list of the live ones, and of others who hold a pin */
    wcast_kept kept;
    const char *meta; /* the newest version's JSON, or NULL */
    uint64_t run;     /* the `channel_id` of its versions */
    wcast_learner_state learner;
    bool is_pushed;                /* a process of this host stores its versions in a remote */
    uint64_t pushed_version;       /* the newest of this run that is stored there, or 0 */
    const wcast_host_stats *hosts; /* a list of those that report to that remote */
} wcast_channel_stats;

/* Each pid below is in its process's own PID namespace. Lists and counts leave out the dead. */

typedef struct wcast_worker_stats {
    const struct wcast_worker_stats *next;
    int32_t pid;
    bool pending; /* it has contributed since the last fold */
} wcast_worker_stats;

typedef struct wcast_reducer_stats {
    const char *reduction; /* "mean", "sum" or "mean_std" */
    uint32_t max_workers;  /* that may have contributed; 0 for "mean_std", which has no limit */
    uint32_t pending;      /* contributions that await a fold, even if their workers have gone */
    uint64_t folds;        /* those that made a version. A load counts as one too. */
    const wcast_worker_stats *workers; /* a list of its handles, the owner's included */
} wcast_reducer_stats;

typedef struct wcast_holder_stats {
    const struct wcast_holder_stats *next;
    int32_t pid;
    uint32_t sets;
} wcast_holder_stats;

/* Each set counts under the first of `queued`, `held`, `sent` and `free` that is true of it. */
typedef struct wcast_pool_stats {
    uint32_t sets;
    uint32_t free;
    uint32_t held;
    uint32_t sent;   /* out as tickets that nobody has redeemed */
    uint32_t queued; /* put, and not yet got */
    bool shut_down;
    const wcast_holder_stats *holders; /* a list of the handles that hold any set */
} wcast_pool_stats;

/* A client that waits for room in a buffer has no request there yet, and is not counted. */
typedef struct wcast_label_stats {
    const struct wcast_label_stats *next;
    const char *name;
    uint32_t batch_size;
    uint32_t buffers;
    uint32_t spare_buffers; /* added because stopped clients held the others */
    uint32_t clients; /* handles with a request that is unanswered, or whose answer is unread */
    uint32_t waiting; /* requests that the server has not taken */
    uint32_t serving; /* requests that it has taken and not answered */
    int64_t longest_wait_ns; /* among those that are waiting */
} wcast_label_stats;

typedef struct wcast_batcher_stats {
    int32_t server_pid;              /* 0 if the server has died, closed or shut down */
    uint32_t clients;                /* handles that have attached */
    const wcast_label_stats *labels; /* a list */
} wcast_batcher_stats;

typedef struct wcast_stats {
    const char *kind;      /* "channel", "reducer", "pool" or "batcher" */
    uint32_t participants; /* live handles; 0 for what a killed job left */
    bool owner_alive;
    int32_t owner_pid;   /* 0 unless it lives */
    size_t host_bytes;   /* of its files, without those of its mirrors */
    size_t device_bytes; /* of a channel's slots */
    /* Each of these is NULL for other kinds, and while the object is being created. A reducer has
     * `channel` too, since subscribers read its versions as they read any channel's. */
    const wcast_channel_stats *channel;
    const wcast_reducer_stats *reducer;
    const wcast_pool_stats *pool;
    const wcast_batcher_stats *batcher;
} wcast_stats;

typedef void wcast_visitor(const char *name, void *context);

/* Calls visit with each object's name, in order, live or not. One that belongs to another, such as
 * a channel's mirror, is called NAME@WHICH. Other users' files are passed over. */
WCAST_API wcast_status wcast_objects_list(wcast_visitor *visit, void *context);

/* Removes what killed jobs left, and calls visit, unless it is NULL, with each name. Never touches
 * a live object or a foreign file. */
WCAST_API wcast_status wcast_objects_collect(wcast_visitor *visit, void *context);

/* Reads the figures of an object, by the name that the list gives it. */
WCAST_API wcast_status wcast_stats_read(const char *name, const wcast_stats **stats);

/* NULL is allowed. */
WCAST_API void wcast_stats_free(const wcast_stats *stats);

#endif
