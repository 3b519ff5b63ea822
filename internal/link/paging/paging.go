// Package paging is for what does not fit in one gRPC message: replies that come
// as a stream of pages, and decisions that go in batches.
package paging

import (
	"errors"
	"io"
)

// MaxTargets is the most names that one decision takes, which bounds its log entry.
const MaxTargets = 1000

// Stream is the receiving end of a call that answers in pages.
type Stream[Page any] interface {
	Recv() (Page, error)
}

// Each visits the pages as they arrive, and returns nil only if the stream came
// to its proper end. If visit may fail, cancel the call afterwards to free it.
func Each[Page any](stream Stream[Page], visit func(Page) error) error {
	for {
		page, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		if err := visit(page); err != nil {
			return err
		}
	}
}
