package rpc

import (
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
)

type threePages struct {
	sent int
	end  error
}

func (s *threePages) Recv() (int, error) {
	if s.sent == 3 {
		return 0, s.end
	}
	s.sent++
	return s.sent, nil
}

func TestEach(t *testing.T) {
	tests := []struct {
		name               string
		end, visited, want error
		pages              []int
	}{
		{"whole stream", io.EOF, nil, nil, []int{1, 2, 3}},
		{"connection lost", io.ErrUnexpectedEOF, nil, io.ErrUnexpectedEOF, []int{1, 2, 3}},
		{"the visitor's own EOF is no end of the stream", io.EOF, io.EOF, io.EOF, []int{1}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			var pages []int
			err := EachPage(&threePages{end: tt.end}, func(page int) error {
				pages = append(pages, page)
				return tt.visited
			})
			assert.Equal(t, tt.pages, pages)
			assert.ErrorIs(t, err, tt.want)
		})
	}
}
