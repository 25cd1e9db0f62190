/* A process that makes a context sends commands to the GPU, and waits until the GPU releases a semaphore.
 * A thread here reads each channel's commands, and carries out only those releases.
 * The formats are those of class/clc56f.h, clc6b5.h and cl9097.h. */
#include "driver.h"

#include <pthread.h>
#include <sys/uio.h>

#define SUBCHANNELS 8
#define METHODS 0x1000

/* A ring of entries, each of which points at a buffer of commands. A command writes values to methods. */
static struct channel {
	NvU64 ring;
	NvU32 ring_entries, next_entry;
	NvU32 last_values[SUBCHANNELS][METHODS];
} *channels[1024];
static int channel_count;

/* With unified addressing, a GPU's address is the process's own. These calls fail cleanly where it is not mapped. */
static bool read_memory(NvU64 address, void *to, size_t size)
{
	struct iovec local = {to, size}, remote = {(void *) address, size};
	return process_vm_readv(getpid(), &local, 1, &remote, 1, 0) == (ssize_t) size;
}

static void write_memory(NvU64 address, NvU64 value, size_t size)
{
	struct iovec local = {&value, size}, remote = {(void *) address, size};
	process_vm_writev(getpid(), &local, 1, &remote, 1, 0);
}

/* Four methods can release a semaphore. Earlier methods have set its address and its value. */
static void run_method(NvU32 *last_values, NvU32 method, NvU32 value)
{
#define LAST(offset) ((NvU64) last_values[(offset) / 4])
#define WIDE(high, low) (LAST(high) << 32 | LAST(low))
	last_values[method] = value;
	switch (4 * method) {
	case 0x6c: /* the host's SEM_EXECUTE */
		if ((value & 7) == 1)
			write_memory(WIDE(0x60, 0x5c), WIDE(0x68, 0x64), value & 1 << 24 ? 8 : 4);
		break;
	case 0x1c: /* the host's older SEMAPHORED */
		if ((value & 31) == 2)
			write_memory(WIDE(0x10, 0x14), LAST(0x18), 4);
		break;
	case 0x1b0c: /* the compute engine's SET_REPORT_SEMAPHORE_D */
		if ((value & 3) == 0)
			write_memory(WIDE(0x1b00, 0x1b04), LAST(0x1b08), 4);
		break;
	case 0x300: /* the copy engine's LAUNCH_DMA */
		if (value & 0x18 && LAST(0x244))
			write_memory(WIDE(0x240, 0x244), LAST(0x248), 4);
		break;
	}
}

static void run_commands(struct channel *channel, const NvU32 *word, const NvU32 *end)
{
	enum { INCREMENTING = 1, NOT_INCREMENTING = 3, IMMEDIATE = 4, INCREMENTING_ONCE = 5 };
	while (word < end) {
		NvU32 head = *word++;
		NvU32 kind = head >> 29, count = head >> 16 & 0x1fff, method = head % METHODS;
		NvU32 *last_values = channel->last_values[(head >> 13) % SUBCHANNELS];
		if (kind == IMMEDIATE)
			run_method(last_values, method, count);
		if (kind != INCREMENTING && kind != NOT_INCREMENTING && kind != INCREMENTING_ONCE)
			continue;
		for (NvU32 at = 0; at < count && word < end; at++) {
			run_method(last_values, method, *word++);
			if (kind == INCREMENTING || (kind == INCREMENTING_ONCE && at == 0))
				method = (method + 1) % METHODS;
		}
	}
}

/* Runs the channel's next entry and clears it. Returns false if there is none. */
static bool run_entry(struct channel *channel)
{
	NvU64 entry, place = channel->ring + sizeof entry * channel->next_entry;
	if (!read_memory(place, &entry, sizeof entry) || !entry)
		return false;
	NvU32 length = entry >> 42 & 0x1fffff, *words = calloc(length + 1, sizeof *words);
	read_memory(entry & 0xfffffffffc, words, length * sizeof *words);
	write_memory(place, 0, sizeof entry);
	run_commands(channel, words, words + length);
	free(words);
	channel->next_entry = (channel->next_entry + 1) % channel->ring_entries;
	return true;
}

static void *run_channels(void *unused)
{
	for (;; usleep(2000))
		for (int at = 0; at < channel_count; at++)
			while (run_entry(channels[at]))
				;
	return unused;
}

void add_channel(const NV_CHANNEL_ALLOC_PARAMS *parameters)
{
	static pthread_t thread;
	if (channel_count == COUNT(channels))
		return;
	struct channel *channel = calloc(1, sizeof *channel);
	channel->ring = parameters->gpFifoOffset;
	channel->ring_entries = parameters->gpFifoEntries;
	channels[channel_count] = channel;
	if (__sync_fetch_and_add(&channel_count, 1) == 0)
		pthread_create(&thread, NULL, run_channels, NULL);
}
