/* The whole public API. Start with base.h, whose rules hold for every call. */
#ifndef WEIGHTCAST_H
#define WEIGHTCAST_H

#include "base.h"
#include "batcher.h"
#include "checkpoint.h"
#include "gpu.h"
#include "inspect.h"
#include "mean_std.h"
#include "pool.h"
#include "publisher.h"
#include "reducer.h"
#include "relay.h"
#include "remote.h"
#include "shard.h"
#include "subscriber.h"
#include "tensor.h"
#include "watcher.h"
#include "window.h"

#endif
