package kafka

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

// Sizes are of records as they lie in memory, unless they say otherwise.
const (
	// recordOverhead is about what the client allocates for a record beside its content.
	recordOverhead = 200
	// readAhead is how much is fetched at a time, and how much is kept ready.
	readAhead = 3 << 20
	// retryAhead is how much one partition keeps ready that is not due.
	retryAhead = 512 << 10
	// maxAhead stops all fetching, when many partitions are paused with records ready.
	// Those that are not due do not count, or they could stop the source for minutes.
	maxAhead = 24 << 20
	// minFetchBytes is the smallest fetch, on the wire.
	minFetchBytes = 64 << 10

	// fetchWait bounds a fetch that finds nothing. A resumed partition waits for it to end.
	fetchWait = 250 * time.Millisecond
	// patience is how long full feeds may keep the others from being fetched. Since it
	// exceeds fetchWait, a feed that gets paused is too slow to run dry on resuming.
	patience = 2 * fetchWait
)

// A feed holds the records of a partition that are fetched and not yet delivered.
type feed struct {
	partition *partition
	records   []*kgo.Record
	size      int
	// next is the offset that the broker should go on from.
	next int64
	// due is when the first record may go, or zero if it is not known to be early.
	due time.Time
	// paused lasts until size falls to resumeAt.
	paused   bool
	resumeAt int
	shared   bool // it was seen to hold another consumer's records
}

func (f *feed) pop(contentSize int) {
	f.records[0] = nil
	f.records = f.records[1:]
	f.size -= contentSize + recordOverhead
}

// A fetcher keeps the feeds supplied, within bounds.
//
// It holds back by not polling where it can. The client throws away what it has fetched
// for a paused partition, so only one that would starve the others is paused.
type fetcher struct {
	*receiver
	feeds   []*feed
	byPlace map[place]*feed
	// sources counts the feeds that are not of retry topics.
	sources int
	// fullSince is when the feeds that are not paused came to hold enough.
	fullSince time.Time
	sizing    bool // unless the user has set the size of fetches
}

func newFetcher(r *receiver) *fetcher {
	return &fetcher{receiver: r, byPlace: map[place]*feed{}, sizing: r.client.OptValue(kgo.FetchMaxBytes) == any(int32(minFetchBytes))}
}

func (at place) set() map[string][]int32 { return map[string][]int32{at.topic: {at.partition}} }

// follow makes the client fetch exactly these partitions. Nothing has been delivered
// from those that are new, so their trackers can be read without the lock.
func (f *fetcher) follow(partitions []*partition) {
	gone := map[string][]int32{}
	f.feeds = slices.DeleteFunc(f.feeds, func(e *feed) bool {
		p := e.partition
		if slices.Contains(partitions, p) {
			return false
		}
		gone[p.topic] = append(gone[p.topic], p.partition)
		delete(f.byPlace, p.place)
		return true
	})
	f.client.RemoveConsumePartitions(gone)
	f.client.ResumeFetchPartitions(gone)

	added := map[string]map[int32]kgo.Offset{}
	f.sources = 0
	for _, p := range partitions {
		if p.delay == 0 {
			f.sources++
		}
		if f.byPlace[p.place] != nil {
			continue
		}
		e := &feed{partition: p, next: p.next}
		f.feeds, f.byPlace[p.place] = append(f.feeds, e), e
		if added[p.topic] == nil {
			added[p.topic] = map[int32]kgo.Offset{}
		}
		added[p.topic][p.partition] = kgo.NewOffset().At(p.next).WithEpoch(p.epoch)
	}
	f.client.AddConsumePartitions(added)
}

// pace pauses and resumes partitions. It reports whether more records are wanted, or
// else when to ask again if nothing is delivered until then.
func (f *fetcher) pace(now time.Time) (hungry bool, review time.Time) {
	var total, flowing, busy int
	for _, e := range f.feeds {
		switch {
		case e.paused && e.size <= e.resumeAt:
			e.paused = false
			f.client.ResumeFetchPartitions(e.partition.set())
		case !e.paused && !e.due.IsZero() && e.size > retryAhead:
			f.pause(e, retryAhead/2)
		}
		if !e.due.IsZero() {
			continue
		}
		if total += e.size; !e.paused && e.size > 0 {
			flowing += e.size
			busy++
		}
	}
	if total >= maxAhead || flowing < readAhead {
		f.fullSince = time.Time{}
		return total < maxAhead, time.Time{}
	}
	if f.fullSince.IsZero() {
		f.fullSince = now
	}
	if review = f.fullSince.Add(patience); now.Before(review) {
		return false, review
	}
	share := readAhead / busy
	for _, e := range f.feeds {
		if !e.paused && e.size >= share {
			f.pause(e, share-1)
		}
	}
	f.fullSince = time.Time{}
	return true, time.Time{}
}

func (f *fetcher) pause(e *feed, resumeAt int) {
	e.paused, e.resumeAt = true, resumeAt
	f.client.PauseFetchPartitions(e.partition.set())
}

// absorb adds fetched records to their feeds. An error ends the link.
func (f *fetcher) absorb(fetches kgo.Fetches) error {
	for _, fetch := range fetches {
		for _, t := range fetch.Topics {
			for i := range t.Partitions {
				if err := f.absorbPartition(t, &t.Partitions[i]); err != nil {
					return err
				}
			}
		}
	}
	if len(fetches) > 0 && f.sizing {
		f.resize()
	}
	return nil
}

func (f *fetcher) absorbPartition(t kgo.FetchTopic, got *kgo.FetchPartition) error {
	e := f.byPlace[place{t.Topic, got.Partition}]
	if isAny(got.Err, context.Canceled, context.DeadlineExceeded) || e == nil && got.Err == nil {
		return nil
	}
	if e == nil {
		return named("topic", t.Topic, "READ", got.Err)
	}
	p := e.partition
	if t.TopicID != [16]byte{} && t.TopicID != p.source.id {
		return changed(p.source, &topic{name: t.Topic, id: t.TopicID})
	}
	if loss, ok := errors.AsType[*kgo.ErrDataLoss](got.Err); ok {
		f.rewind(p, loss.ResetTo)
		return nil
	}
	if len(got.Records) > 0 {
		first := got.Records[0].Offset
		if first < e.next {
			f.rewind(p, first)
			return nil
		}
		f.reportSkipped(p.place, min(first, got.LogStartOffset)-e.next, first)
		for _, r := range got.Records {
			e.size += contentSize(r) + recordOverhead
		}
		e.records, e.next = append(e.records, got.Records...), got.Records[len(got.Records)-1].Offset+1
	}
	if huge, ok := errors.AsType[*kgo.ErrDecompressTooLarge](got.Err); ok { // the client stops this partition alone
		f.mu.Lock()
		defer f.mu.Unlock()
		p.stoppage = fmt.Errorf("topic %q, partition %d, stopped at offset %d: a batch is too large once decompressed; raise kgo.MaxDecompressBatchBytes in Config.Options",
			p.topic, p.partition, huge.Offset)
		return nil
	}
	return named("topic", t.Topic, "READ", got.Err)
}

// resize sets the size of fetches so that, once decompressed, they come to readAhead.
func (f *fetcher) resize() {
	wire, memory := f.gauge.wire.Swap(0), f.gauge.memory.Swap(0)
	if wire == 0 || memory == 0 {
		return
	}
	const spread = 8 // partitions in one fetch, so that many keys are ready at once
	sources := max(f.sources, 1)
	brokers := min(max(len(f.client.DiscoveredBrokers()), 1), sources)
	size := min(readAhead*wire/memory, readAhead) / int64(brokers)
	each := size / int64(min(sources/brokers, spread))
	f.client.UpdateFetchMaxBytes(int32(max(size, minFetchBytes)), int32(max(each, minFetchBytes/spread)))
}

// A gauge measures how much records grow between the wire and memory.
type gauge struct{ wire, memory atomic.Int64 }

// OnFetchBatchRead implements [kgo.HookFetchBatchRead].
func (g *gauge) OnFetchBatchRead(_ kgo.BrokerMetadata, _ string, _ int32, batch kgo.FetchBatchMetrics) {
	g.wire.Add(int64(batch.CompressedBytes))
	g.memory.Add(int64(batch.UncompressedBytes + batch.NumRecords*recordOverhead))
}
