// Undefined values: unset shared memory and local variables, and what a shuffle gets from a lane that is not there.
//
// Right kernels read such junk all the time, and throw it away. So a block that has read any is undone and run
// again with other junk. It is at fault if it then writes anything else to global memory, or ends in another way.

// A block first runs with zeros. As floats of any width these bytes are a NaN, a huge number and its negative.
constexpr unsigned char OTHER_JUNK[] = {0xff, 0x7b, 0xfb};

struct {
    unsigned char byte;  // The first `altered` reads get this, and the rest zeros.
    long altered, reads;
    Fault last_altered;
} junk;

[[gnu::noinline]] unsigned char read_junk(const char* name, Site site, long detail, long number, long bytes) {
    if (++junk.reads == junk.altered) junk.last_altered = {name, party(*current, site, detail), {}, number, bytes};
    return junk.reads <= junk.altered ? junk.byte : 0;
}

// ---- Undoing a block ----

struct Change {
    size_t address, bytes;
    standin::Bits other;  // What the memory held before the change; after undoing, what it held after.
};
std::vector<Change> changes, replayed_changes;

inline void note_change(size_t address, size_t bytes) {
    auto& list = is_replay ? replayed_changes : changes;
    list.push_back({address, bytes});
    if (bytes == 4)
        memcpy(&list.back().other, (void*)address, 4);  // The usual size, without a call.
    else
        memcpy(&list.back().other, (void*)address, bytes);
}

size_t scramble(size_t bits) {
    for (int round = 0; round < 2; round++) bits = (bits ^ bits >> 31) * 0x9e3779b97f4a7c15;
    return bits ^ bits >> 31;
}

// Undoes a change, or redoes it. In the XOR of the results, the values between a byte's first and last cancel out.
size_t flip(Change& change) {
    size_t hash = 0;
    auto memory = (unsigned char*)change.address, other = (unsigned char*)&change.other;
    for (size_t i = 0; i < change.bytes; i++) {
        hash ^= scramble((change.address + i) << 8 | memory[i]) ^ scramble((change.address + i) << 8 | other[i]);
        std::swap(memory[i], other[i]);
    }
    return hash;
}

// Returns a hash of the block's outcome: what it had changed, and its fault.
size_t undo(std::vector<Change>& list) {
    size_t hash = launch->fault.name ? scramble((size_t)launch->fault.name + launch->fault.one.site) : 0;
    for (auto change = list.rbegin(); change != list.rend(); change++) hash ^= flip(*change);
    return hash;
}

bool has_failed(const char* name) { return launch->fault.name && !strcmp(launch->fault.name, name); }

void run_block();

size_t replay(unsigned char byte, long altered) {
    if (has_failed("interrupt")) return 0;
    junk = {byte, altered};
    launch->fault.name = nullptr;
    replayed_changes.clear();
    run_block();
    return undo(replayed_changes);
}

// After a block that read junk. If the junk matters, this finds the first read that does, and makes it the fault.
void judge_junk() {
    static FILE* nowhere = fopen("/dev/null", "w");
    FILE* output = std::exchange(stdout, nowhere);  // Or printf would say everything again.
    auto handed_over = released;
    Fault fault = launch->fault;
    size_t outcome = undo(changes);
    long reads = junk.reads;
    is_replay = true;
    most_steps = 4 * steps + 100'000;
    for (unsigned char byte : OTHER_JUNK) {
        if (replay(byte, reads) == outcome) continue;
        long harmless = 0, harmful = reads;
        while (harmful - harmless > 1) {
            long middle = (harmless + harmful) / 2;
            (replay(byte, middle) == outcome ? harmless : harmful) = middle;
        }
        replay(byte, harmful);
        fault = junk.last_altered;
        break;
    }
    if (!has_failed("interrupt")) launch->fault = fault;
    for (Change& change : changes) flip(change);
    is_replay = false;
    most_steps = -1;
    stdout = output;
    released.swap(handed_over);
}
