/* The stand-in's MIG calls, with the driver's rules on placement, counts and teardown order.
 *
 * standin_profile() gives a card a profile. standin_busy() puts a process on an instance, and
 * standin_reboot() forgets every instance and the mode. */
enum { NOT_FOUND = 6, IN_USE = 19, INSUFFICIENT_RESOURCES = 23 };
enum { MAX_PROFILES = 32, MAX_SLICES = 8, COMPUTE_ID = 40 };

typedef struct { unsigned start, size; } placement;
typedef struct {
    unsigned version, id, p2p, slices, most, engines[6];
    u64 memory_mb;
    char name[96];
} profile_info;
typedef struct { unsigned version, id, slices, most, engines[6]; char name[96]; } compute_info;
typedef struct { card *device; unsigned id, profile_id; placement place; } instance_info;
typedef struct { profile_info info; unsigned size, starts; } profile;
typedef struct { card *parent; profile *kind; unsigned start, computes, busy; } instance;

/* An instance is stored by its first slice, and so is its MIG device, after the real cards. */
static struct {
    unsigned enabled, pending, needs_reset;
    profile profiles[MAX_PROFILES];
    instance instances[MAX_SLICES];
} mig[MAX_CARDS];
static unsigned instances_made;

static card *device_of(instance *i) { return &cards[MAX_CARDS + (i->parent - cards) * MAX_SLICES + i->start]; }
static unsigned span(unsigned start, unsigned size) { return ((1u << size) - 1) << start; }

static profile *by_id(card *c, unsigned id) {
    for (profile *p = mig[c - cards].profiles; p < mig[c - cards].profiles + MAX_PROFILES; p++)
        if (p->size && p->info.id == id) return p;
    return NULL;
}

static void mig_reset(void) { memset(mig, 0, sizeof mig); }
void standin_busy(int index, unsigned start, unsigned busy) { mig[index].instances[start].busy = busy; }
void standin_needs_reset(int index, unsigned needs) { mig[index].needs_reset = needs; }
unsigned standin_pending(int index) { return mig[index].pending; }

void standin_reboot(void) {
    for (int i = 0; i < MAX_CARDS; i++) {
        mig[i].enabled = mig[i].pending = 0;
        memset(mig[i].instances, 0, sizeof mig[i].instances);
    }
}

/* `starts` has a bit for each legal first slice. */
void standin_profile(int index, unsigned number, unsigned id, const char *name, unsigned slices,
                     unsigned size, unsigned starts, unsigned most) {
    profile *p = &mig[index].profiles[number];
    *p = (profile){{.id = id, .slices = slices, .most = most, .memory_mb = 9984 * size}, size, starts};
    text(p->info.name, sizeof p->info.name, name);
}

int nvmlDeviceGetHandleByUUID(const char *uuid, card **out) {
    for (int i = 0; i < card_count; i++)
        if (!strcmp(cards[i].uuid, uuid)) { ENTER(i); *out = &cards[i]; return OK; }
    return NOT_FOUND;
}

int nvmlDeviceGetMigMode(card *c, unsigned *current, unsigned *pending) {
    ENTER(c - cards);
    if (!mig[c - cards].profiles[0].size) return NOT_SUPPORTED;
    *current = mig[c - cards].enabled;
    *pending = mig[c - cards].pending;
    return OK;
}

int nvmlDeviceSetMigMode(card *c, unsigned mode, unsigned *activation) {
    ENTER(c - cards);
    if (!mig[c - cards].profiles[0].size) return NOT_SUPPORTED;
    for (int s = 0; s < MAX_SLICES; s++)
        if (mig[c - cards].instances[s].kind && !mode) return IN_USE;
    mig[c - cards].pending = mode;
    *activation = mig[c - cards].needs_reset && mode != mig[c - cards].enabled ? IN_USE : OK;
    if (*activation == OK) mig[c - cards].enabled = mode;
    return OK;
}

int nvmlDeviceGetGpuInstanceProfileInfoV(card *c, unsigned number, profile_info *out) {
    ENTER(c - cards);
    if (out->version != (sizeof *out | 2 << 24)) return VERSION_MISMATCH;
    if (number >= MAX_PROFILES || !mig[c - cards].profiles[number].size) return NOT_SUPPORTED;
    *out = mig[c - cards].profiles[number].info;
    return OK;
}

int nvmlDeviceGetGpuInstancePossiblePlacements_v2(card *c, unsigned id, placement *out, unsigned *count) {
    ENTER(c - cards);
    profile *p = by_id(c, id);
    if (!p) return INVALID_ARGUMENT;
    *count = 0;
    for (unsigned s = 0; s < MAX_SLICES; s++)
        if (p->starts >> s & 1) out[(*count)++] = (placement){s, p->size};
    return OK;
}

int nvmlDeviceCreateGpuInstanceWithPlacement(card *c, unsigned id, placement *at, instance **out) {
    ENTER(c - cards);
    profile *p = by_id(c, id);
    instance *all = mig[c - cards].instances;
    if (!mig[c - cards].enabled) return NOT_SUPPORTED;
    if (!p || at->size != p->size || at->start >= MAX_SLICES || !(p->starts >> at->start & 1))
        return INVALID_ARGUMENT;
    unsigned alike = 0;
    for (unsigned s = 0; s < MAX_SLICES; s++) {
        if (all[s].kind && span(s, all[s].kind->size) & span(at->start, at->size)) return INSUFFICIENT_RESOURCES;
        alike += all[s].kind == p;
    }
    if (alike >= p->info.most) return INSUFFICIENT_RESOURCES;
    *(*out = &all[at->start]) = (instance){c, p, at->start, 0, 0};
    return OK;
}

int nvmlDeviceGetGpuInstances(card *c, unsigned id, instance **out, unsigned *count) {
    ENTER(c - cards);
    if (!mig[c - cards].enabled) return NOT_SUPPORTED;
    *count = 0;
    for (instance *i = mig[c - cards].instances; i < mig[c - cards].instances + MAX_SLICES; i++)
        if (i->kind && i->kind->info.id == id) out[(*count)++] = i;
    return OK;
}

int nvmlGpuInstanceGetInfo(instance *i, instance_info *out) {
    ENTER(i->parent - cards);
    *out = (instance_info){i->parent, i->start + 1, i->kind->info.id, {i->start, i->kind->size}};
    return OK;
}

int nvmlGpuInstanceDestroy(instance *i) {
    ENTER(i->parent - cards);
    if (i->computes) return IN_USE;
    i->kind = NULL;
    return OK;
}

/* Profile n has n + 1 slices. Only the one that spans the instance can be created. */
int nvmlGpuInstanceGetComputeInstanceProfileInfoV(instance *i, unsigned number, unsigned engine, compute_info *out) {
    ENTER(i->parent - cards);
    if (out->version != (sizeof *out | 2 << 24)) return VERSION_MISMATCH;
    if (engine || number >= i->kind->info.slices) return NOT_SUPPORTED;
    *out = (compute_info){.id = COMPUTE_ID + number + 1, .slices = number + 1};
    return OK;
}

int nvmlGpuInstanceCreateComputeInstance(instance *i, unsigned id, instance **out) {
    ENTER(i->parent - cards);
    if (id != COMPUTE_ID + i->kind->info.slices) return INVALID_ARGUMENT;
    if (i->computes) return INSUFFICIENT_RESOURCES;
    i->computes = 1;
    snprintf(device_of(i)->uuid, sizeof cards->uuid, "MIG-%08x-0000-0000-0000-000000000000", ++instances_made);
    *out = i;
    return OK;
}

int nvmlGpuInstanceGetComputeInstances(instance *i, unsigned id, instance **out, unsigned *count) {
    ENTER(i->parent - cards);
    *count = id == COMPUTE_ID + i->kind->info.slices ? i->computes : 0;
    *out = i;
    return OK;
}

int nvmlComputeInstanceDestroy(instance *i) {
    ENTER(i->parent - cards);
    if (i->busy) return IN_USE;
    i->computes = 0;
    return OK;
}

int nvmlDeviceGetMaxMigDeviceCount(card *c, unsigned *out) { ENTER(c - cards); *out = MAX_SLICES; return OK; }

int nvmlDeviceGetMigDeviceHandleByIndex(card *c, unsigned index, card **out) {
    ENTER(c - cards);
    for (instance *i = mig[c - cards].instances; i < mig[c - cards].instances + MAX_SLICES; i++)
        if (i->computes && !index--) { *out = device_of(i); return OK; }
    return NOT_FOUND;
}

int nvmlDeviceGetGpuInstanceId(card *device, unsigned *out) { ENTER(ALL); *out = (device - cards - MAX_CARDS) % MAX_SLICES + 1; return OK; }
int nvmlDeviceGetComputeInstanceId(card *device, unsigned *out) { (void)device; ENTER(ALL); *out = 0; return OK; }
