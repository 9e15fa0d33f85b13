// Package minheap is a priority queue from which any item can be removed.
package minheap

import "container/heap"

// An Item knows its order, and remembers its place so that it can leave a heap early.
type Item[T any] interface {
	Before(other T) bool
	// PlaceAt is told the item's index whenever that changes, and -1 when it leaves.
	PlaceAt(index int)
}

// A Heap keeps its least item at index 0. The zero value is empty.
type Heap[T Item[T]] []T

// Add puts item in its place.
func (h *Heap[T]) Add(item T) { heap.Push((*sifter[T])(h), item) }

// Remove takes out the item at index, and returns it.
func (h *Heap[T]) Remove(index int) T { return heap.Remove((*sifter[T])(h), index).(T) }

// A sifter is a Heap as a [heap.Interface].
type sifter[T Item[T]] []T

func (h *sifter[T]) Len() int           { return len(*h) }
func (h *sifter[T]) Less(i, j int) bool { return (*h)[i].Before((*h)[j]) }

func (h *sifter[T]) Swap(i, j int) {
	s := *h
	s[i], s[j] = s[j], s[i]
	s[i].PlaceAt(i)
	s[j].PlaceAt(j)
}

func (h *sifter[T]) Push(value any) {
	item := value.(T)
	item.PlaceAt(len(*h))
	*h = append(*h, item)
}

func (h *sifter[T]) Pop() any {
	last := len(*h) - 1
	item := (*h)[last]
	item.PlaceAt(-1)
	clear((*h)[last:])
	*h = (*h)[:last]
	return item
}
