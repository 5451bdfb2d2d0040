// The whole public API.
//
// Set the fields of its structs by name: later releases may add fields between them. The namespaces
// within `regard`, such as `detail`, are not public.
#pragma once

#include "regard/attention.h"
#include "regard/backward.h"
#include "regard/block_mask.h"
#include "regard/cpu.h"
#include "regard/cuda.h"
#include "regard/delta_rule.h"
#include "regard/engine.h"
#include "regard/executor.h"
#include "regard/inspection.h"
#include "regard/kv_cache.h"
#include "regard/layers.h"
#include "regard/merge.h"
#include "regard/model.h"
#include "regard/positions.h"
#include "regard/trainer.h"
#include "regard/training.h"
#include "regard/view.h"
