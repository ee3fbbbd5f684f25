/* A stand-in libnvidia-ml.so.1: the C interface that pynvml calls, over cards set up by a test.
 *
 * standin_add() adds a card. standin_fail() makes one function, or with "*" every function,
 * return an error for one card or for all (-1). With the code HANG it blocks until healed. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, TIMEOUT = 10, VERSION_MISMATCH = 25 };
enum { MAX_CARDS = 16, MAX_LINKS = 18, MAX_FAULTS = 32, SWITCH = -1, DOWN = -2, ALL = -1, HANG = -1 };

typedef unsigned long long u64;
typedef struct { u64 total, free, used; } memory_v1;
typedef struct { unsigned version; u64 total, reserved, free, used; } memory_v2;
typedef struct {
    char legacy_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
} pci_info;
typedef struct {
    char uuid[96], name[96];
    unsigned minor, bus, links, architecture;
    u64 total, reserved, ecc_errors, event_types, process_memory, untraced;
    unsigned pid, sm, ends;
    int peer_bus[MAX_LINKS];
} card;

/* The cards, and then eight MIG devices for each. */
static card cards[MAX_CARDS * 9];
static struct { char function[64]; int index, code; } faults[MAX_FAULTS];
typedef struct { card *device; u64 type, data; unsigned gpu_instance, compute_instance; } event;
static event events[64];
static int events_raised, events_read;
static int card_count, users;
static volatile int fault_count;

void standin_heal(void) { fault_count = 0; }
static void mig_reset(void);
void standin_reset(void) { card_count = fault_count = events_raised = events_read = 0; mig_reset(); }
int standin_users(void) { return users; }

void standin_add(const char *uuid, const char *name, unsigned minor, unsigned bus, u64 total,
                 u64 reserved) {
    card *c = &cards[card_count++];
    *c = (card){.architecture = 9, .minor = minor, .bus = bus, .total = total, .reserved = reserved};
    snprintf(c->uuid, sizeof c->uuid, "%s", uuid);
    snprintf(c->name, sizeof c->name, "%s", name);
}

/* peer_bus is another card's bus, SWITCH or DOWN. */
void standin_link(int index, int peer_bus) { cards[index].peer_bus[cards[index].links++] = peer_bus; }

void standin_fail(const char *function, int index, int code) {
    snprintf(faults[fault_count].function, sizeof faults[0].function, "%s", function);
    faults[fault_count].index = index;
    faults[fault_count++].code = code;
}

static int fault(const char *function, int index) {
    for (int i = 0; i < fault_count; i++)
        if ((faults[i].index == ALL || faults[i].index == index) &&
            (!strcmp(faults[i].function, "*") || !strcmp(faults[i].function, function))) {
            if (faults[i].code != HANG) return faults[i].code;
            while (fault_count) usleep(1000);
        }
    return OK;
}

#define ENTER(index) \
    if (!users) return UNINITIALIZED; \
    if (fault(__func__, index)) return fault(__func__, index)
#define ENTER_LINK(c, link) \
    ENTER(c - cards); \
    if (!c->links) return NOT_SUPPORTED; \
    if (link >= c->links) return INVALID_ARGUMENT

static int text(char *out, unsigned size, const char *value) {
    snprintf(out, size, "%s", value);
    return OK;
}

static int pci(pci_info *out, unsigned bus) {
    *out = (pci_info){.bus = bus};
    snprintf(out->legacy_id, sizeof out->legacy_id, "0000:%02X:00.0", bus & 0xFF);
    snprintf(out->bus_id, sizeof out->bus_id, "00000000:%02X:00.0", bus & 0xFF);
    return OK;
}

int nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    if (fault(__func__, ALL)) return fault(__func__, ALL);
    users++;
    return OK;
}

int nvmlShutdown(void) { return users ? (users--, OK) : UNINITIALIZED; }
const char *nvmlErrorString(int code) { (void)code; return "Stand-in error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { ENTER(ALL); return text(out, size, "570.86.15"); }
int nvmlSystemGetCudaDriverVersion(int *out) { ENTER(ALL); *out = 12080; return OK; }
int nvmlDeviceGetCount_v2(unsigned *out) { ENTER(ALL); *out = card_count; return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, card **out) {
    ENTER(index);
    if (index >= (unsigned)card_count) return INVALID_ARGUMENT;
    *out = &cards[index];
    return OK;
}

int nvmlDeviceGetUUID(card *c, char *out, unsigned size) { ENTER(c - cards); return text(out, size, c->uuid); }
int nvmlDeviceGetName(card *c, char *out, unsigned size) { ENTER(c - cards); return text(out, size, c->name); }
void standin_architecture(int index, unsigned number) { cards[index].architecture = number; }
int nvmlDeviceGetArchitecture(card *c, unsigned *out) { ENTER(c - cards); *out = c->architecture; return OK; }
int nvmlDeviceGetCudaComputeCapability(card *c, int *major, int *minor) { ENTER(c - cards); *major = c->architecture; *minor = 0; return OK; }
int nvmlDeviceGetMinorNumber(card *c, unsigned *out) { ENTER(c - cards); *out = c->minor; return OK; }
int nvmlDeviceGetPciInfo_v3(card *c, pci_info *out) { ENTER(c - cards); return pci(out, c->bus); }

/* Memory in use that no process is charged with, as managed memory is. */
void standin_untraced(int index, u64 memory) { cards[index].untraced = memory; }
/* The card's process ends just after the next reading of the card's memory. */
void standin_end_soon(int index) { cards[index].ends = 1; }

static u64 read_used(card *c) {
    u64 used = c->untraced + (c->pid ? c->process_memory : 0), usable = c->total - c->reserved;
    if (c->ends) c->pid = c->sm = c->ends = 0;
    return used < usable ? used : usable;
}

int nvmlDeviceGetMemoryInfo(card *c, memory_v1 *out) {
    ENTER(c - cards);
    u64 used = c->reserved + read_used(c);
    *out = (memory_v1){c->total, c->total - used, used};
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(card *c, memory_v2 *out) {
    ENTER(c - cards);
    if (out->version != (sizeof *out | 2 << 24)) return VERSION_MISMATCH;
    u64 used = read_used(c);
    *out = (memory_v2){out->version, c->total, c->reserved, c->total - c->reserved - used, used};
    return OK;
}

enum { XID_EVENT = 8, UNCORRECTED = 1, VOLATILE = 0 };

void standin_ecc(int index, unsigned count) { cards[index].ecc_errors = count; }

/* As with the driver, only a registered card's events are delivered. */
void standin_xid(int index, unsigned xid) {
    if (cards[index].event_types & XID_EVENT)
        events[events_raised++ % 64] = (event){&cards[index], XID_EVENT, xid, ~0u, ~0u};
}

int nvmlEventSetCreate(void **out) { ENTER(ALL); *out = events; return OK; }
int nvmlEventSetFree(void *set) { return set == events ? OK : INVALID_ARGUMENT; }
int nvmlDeviceGetSupportedEventTypes(card *c, u64 *out) { ENTER(c - cards); *out = XID_EVENT; return OK; }

int nvmlDeviceRegisterEvents(card *c, u64 types, void *set) {
    ENTER(c - cards);
    if (set != events) return INVALID_ARGUMENT;
    c->event_types = types;
    return OK;
}

int nvmlEventSetWait_v2(void *set, event *out, unsigned milliseconds) {
    ENTER(ALL);
    if (set != events || milliseconds) return INVALID_ARGUMENT;
    if (events_read == events_raised) return TIMEOUT;
    *out = events[events_read++ % 64];
    return OK;
}

int nvmlDeviceGetTotalEccErrors(card *c, unsigned kind, unsigned counter, u64 *out) {
    ENTER(c - cards);
    *out = kind == UNCORRECTED && counter == VOLATILE ? c->ecc_errors : 1000;
    return OK;
}

typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } process_info;
typedef struct { unsigned pid; u64 time; unsigned sm, memory, encoder, decoder; } process_sample;
enum { NO_SAMPLES = 6, TOO_SHORT = 7 };

/* The card's one process, which uses it for both compute and graphics. */
void standin_process(int index, unsigned pid, u64 memory, unsigned sm) {
    cards[index].pid = pid, cards[index].process_memory = memory, cards[index].sm = sm;
}

static int list_process(card *c, unsigned *count, process_info *out) {
    unsigned room = *count;
    if (!(*count = c->pid != 0)) return OK;
    if (!room) return TOO_SHORT;
    *out = (process_info){c->pid, c->process_memory, ~0u, ~0u};
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(card *c, unsigned *count, process_info *out) { ENTER(c - cards); return list_process(c, count, out); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(card *c, unsigned *count, process_info *out) { ENTER(c - cards); return list_process(c, count, out); }

int nvmlDeviceGetProcessUtilization(card *c, process_sample *out, unsigned *count, u64 since) {
    ENTER(c - cards);
    if (!c->sm) return NO_SAMPLES;
    *count = 1;
    if (!out) return TOO_SHORT;
    *out = (process_sample){c->pid, since + 1, c->sm, 0, 0, 0};
    return OK;
}

int nvmlDeviceGetNvLinkState(card *c, unsigned link, unsigned *out) {
    ENTER_LINK(c, link);
    *out = c->peer_bus[link] != DOWN;
    return OK;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(card *c, unsigned link, unsigned *out) {
    ENTER_LINK(c, link);
    *out = c->peer_bus[link] == SWITCH ? 2 : 0;
    return OK;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(card *c, unsigned link, pci_info *out) {
    ENTER_LINK(c, link);
    return pci(out, c->peer_bus[link]);
}

#include "standin_mig.h"

/* For a process that no test can reach into: two cards, whose minors are not in index order. */
#ifdef WITH_CARDS
__attribute__((constructor)) static void add_cards(void) {
    standin_add("GPU-00000000-0000-0000-0000-0000000000a1", "NVIDIA L4", 1, 7, 24ull << 30, 0);
    standin_add("GPU-00000000-0000-0000-0000-0000000000a0", "NVIDIA L4", 0, 8, 24ull << 30, 0);
}
#endif
