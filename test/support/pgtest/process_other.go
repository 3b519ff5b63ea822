//go:build !linux

package pgtest

import (
	"errors"
	"syscall"
)

func unprivileged(...string) (*syscall.SysProcAttr, error) { return &syscall.SysProcAttr{}, nil }

func freeze(int) ([]int, error) { return nil, errors.ErrUnsupported }

func thaw([]int) {}
