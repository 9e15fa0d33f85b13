package memory

import "container/heap"

// A ranked item knows its order, and remembers its place so that it can leave a heap early.
type ranked[T any] interface {
	before(other T) bool
	placeAt(index int)
}

// A minHeap keeps its least item at index 0.
type minHeap[T ranked[T]] []T

func (h *minHeap[T]) add(item T)       { heap.Push(h, item) }
func (h *minHeap[T]) remove(index int) { heap.Remove(h, index) }

func (h *minHeap[T]) Len() int           { return len(*h) }
func (h *minHeap[T]) Less(i, j int) bool { return (*h)[i].before((*h)[j]) }

func (h *minHeap[T]) Swap(i, j int) {
	s := *h
	s[i], s[j] = s[j], s[i]
	s[i].placeAt(i)
	s[j].placeAt(j)
}

func (h *minHeap[T]) Push(value any) {
	item, _ := value.(T)
	item.placeAt(len(*h))
	*h = append(*h, item)
}

func (h *minHeap[T]) Pop() any {
	last := len(*h) - 1
	clear((*h)[last:])
	*h = (*h)[:last]
	return nil
}
