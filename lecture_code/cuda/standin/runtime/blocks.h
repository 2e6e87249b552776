// Runs a block. A thread runs until it ends or has to wait, and a warp until none of its lanes can go on.

template <class Visit> void for_lanes(unsigned lanes, Visit visit) {
    for (; lanes; lanes &= lanes - 1) visit(__builtin_ctz(lanes));
}

// ---- Meetings of lanes ----

// Hands each lane of `group` what it came for. That cannot wait until it runs: by then others are at the next meeting.
void hold_meeting(Thread* warp, unsigned group) {
    const Thread& host = warp[__builtin_ctz(group)];
    unsigned votes = 0;
    if (host.meeting == standin::SYNC) order_lanes(warp, group);
    if (host.meeting == standin::VOTE) for_lanes(group, [&](unsigned lane) { votes |= warp[lane].value << lane; });
    for_lanes(group, [&](unsigned lane) {
        Thread& thread = warp[lane];
        thread.state = READY;
        thread.present = group;
        thread.result = host.meeting == standin::VOTE ? votes : warp[thread.source].value;
        if (host.meeting != standin::EXCHANGE) return;
        for_lanes(group,
                  [&](unsigned from) { memcpy((char*)thread.all + from * host.bytes, warp[from].mine, host.bytes); });
    });
}

// A live lane in the mask of `host` that is not at the same kind of meeting with the same mask, if there is one.
const Thread* missing_lane(Thread* warp, const Thread& host, unsigned alive) {
    for (unsigned lanes = host.mask & alive; lanes; lanes &= lanes - 1) {
        const Thread& guest = warp[__builtin_ctz(lanes)];
        if (guest.state != AT_MEETING || guest.mask != host.mask || guest.meeting != host.meeting ||
            guest.bytes != host.bytes)
            return &guest;
    }
    return nullptr;
}

// Lanes count as active together if they stand at one __activemask(). The earliest in the code goes first, so that
// lanes inside a branch catch up with those after it.
void answer_activemask(Thread* warp, unsigned asking) {
    Site earliest = ~0u;
    unsigned group = 0;
    for_lanes(asking, [&](unsigned lane) { earliest = std::min(earliest, warp[lane].waits_at); });
    for_lanes(asking, [&](unsigned lane) { group |= unsigned(warp[lane].waits_at == earliest) << lane; });
    for_lanes(group, [&](unsigned lane) { warp[lane].state = READY, warp[lane].present = group; });
}

// Returns whether a lane is polling memory, and so wants another turn once the other warps have had one.
bool run_warp(Thread* warp, unsigned lanes) {
    for (unsigned lane = 0; lane < lanes; lane++)
        if (warp[lane].state == POLLING) warp[lane].state = READY;
    while (true) {
        unsigned in_state[ENDED + 1] = {};
        for (unsigned lane = 0; lane < lanes; lane++) {
            if (warp[lane].state == READY) resume(warp[lane]);
            in_state[warp[lane].state] |= 1u << lane;
        }
        unsigned alive = ~0u >> (WARP - lanes) & ~in_state[ENDED];
        bool has_met = false;
        for_lanes(in_state[AT_MEETING], [&](unsigned lane) {
            if (warp[lane].state != AT_MEETING || missing_lane(warp, warp[lane], alive)) return;
            hold_meeting(warp, warp[lane].mask & alive);
            has_met = true;
        });
        if (has_met) continue;
        if (in_state[AT_ACTIVEMASK]) {
            answer_activemask(warp, in_state[AT_ACTIVEMASK]);
            continue;
        }
        if (in_state[POLLING] || !in_state[AT_MEETING]) return in_state[POLLING];
        const Thread &host = warp[__builtin_ctz(in_state[AT_MEETING])], &guest = *missing_lane(warp, host, alive);
        fail({"missing lane", party(host, host.waits_at, host.mask),
              party(guest, guest.waits_at, guest.state == AT_MEETING ? guest.mask : -1l)});
    }
}

// ---- Barriers ----

std::vector<Site> barriers_passed;
unsigned barrier_votes;

void note_leaver(const Thread& leaver, const Thread& waiter) {
    Site site = leaver.last_access;
    for (const Skip& skip : possible_skips)
        if (skip.leaver.site == site && skip.waiter.site == waiter.waits_at) return;
    bool is_repeated = std::count(barriers_passed.begin(), barriers_passed.end(), waiter.waits_at);
    possible_skips.push_back({party(leaver, site), party(waiter, waiter.waits_at), is_repeated});
}

// Every thread has ended or stands at a barrier. Returns whether any goes on.
bool pass_barrier() {
    Thread* end = threads + thread_count;
    Thread* first = std::find_if(threads, end, [](Thread& thread) { return thread.state == AT_BARRIER; });
    if (first == end) return false;
    barrier_votes = 0;
    for (Thread* thread = threads; thread < end; thread++) {
        if (thread->state == ENDED) {
            if (left_at[thread->id] != NEVER) continue;
            leave_block(*thread);
            if (thread->last_access) note_leaver(*thread, *first);
            continue;
        }
        if (thread->waits_at != first->waits_at)
            fail({"two barriers", party(*first, first->waits_at), party(*thread, thread->waits_at)});
        barrier_votes += thread->value;
        thread->state = READY;
        thread->last_access = 0;
    }
    if (!std::count(barriers_passed.begin(), barriers_passed.end(), first->waits_at))
        barriers_passed.push_back(first->waits_at);
    order_block();
    return true;
}

// Odd blocks take their warps backwards, so that a kernel cannot count on the order of its atomics.
[[gnu::noipa]] void run_threads() {
    unsigned warps = (thread_count + WARP - 1) / WARP;
    bool backwards = (blockIdx.x + blockIdx.y + blockIdx.z) % 2, is_polling;
    do {
        is_polling = false;
        for (unsigned turn = 0; turn < warps; turn++) {
            unsigned first = WARP * (backwards ? warps - 1 - turn : turn);
            is_polling |= run_warp(threads + first, std::min(WARP, thread_count - first));
        }
    } while (is_polling || pass_barrier());
}

[[gnu::noipa]] void run_block() {
    if (__builtin_setjmp(way_out)) return;
    block_start = phase_start = advance();
    if (!is_replay) block_starts.push_back(block_start);
    steps = idle_polls = crowds_in_use = 0;
    std::fill_n(left_at, thread_count, NEVER);
    suspects.clear();
    possible_skips.clear();
    barriers_passed.clear();
    for (Thread* thread = threads; thread < threads + thread_count; thread++) {
        thread->state = READY;
        thread->acquired = 1;  // So the empty stamp, of time 0, precedes everything.
        thread->fenced = thread->last_access = thread->polls = thread->polls_at_pause = 0;
    }
    run_threads();
}

void run_grid() {
    now = 0;
    has_fences = false;
    most_steps = -1;
    block_starts.clear();
    memset(warp_synced, 0, sizeof warp_synced);
    for (unsigned id = 0; id < (thread_count + WARP - 1) / WARP * WARP; id++) {
        Thread& thread = threads[id];
        thread.id = id;
        thread.acquired = thread.fenced = 0;
        thread.index = {id % blockDim.x, id / blockDim.x % blockDim.y, id / blockDim.x / blockDim.y};
        memset(thread.known, 0, sizeof thread.known);
    }
    current = threads;
    block_number = 0;
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++, block_number++) {
                junk.reads = junk.altered = 0;
                changes.clear();
                run_block();
                // Junk may have led to a bad address or the like. A race is the better name for what led to junk.
                bool is_race = launch->fault.name && !strncmp(launch->fault.name, "race", 4);
                if (junk.reads && !is_race && !has_failed("interrupt") && !has_failed("cannot run")) judge_junk();
                if (launch->fault.name) return;
            }
}
