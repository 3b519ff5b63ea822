//go:build linux

package main

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"time"
)

var anonymousMemory = regexp.MustCompile(`(?m)^RssAnon:\s*(\d+) kB`)

// peakMemory returns the most memory, in MB, that this program's fleetpki processes held during some work,
// by their command. That is RssAnon, which leaves out the pages of mapped files, since the kernel can take those
// back. The kernel keeps no peak of it, so it is read every 10 ms.
func (b *bench) peakMemory(work func() error) (map[string]float64, error) {
	peaks, done := map[string]float64{}, make(chan error)
	go func() { done <- work() }()
	ticker := time.NewTicker(10 * time.Millisecond)
	defer ticker.Stop()
	var children []int
	for tick := 0; ; tick++ {
		if tick%10 == 0 {
			children = childProcesses()[os.Getpid()]
		}
		for _, pid := range children {
			// A process that has ended has neither.
			line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
			status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
			args, match := strings.Split(string(line), "\x00"), anonymousMemory.FindSubmatch(status)
			if len(args) > 1 && args[0] == b.binary && match != nil {
				size, _ := strconv.Atoi(string(match[1]))
				peaks[args[1]] = max(peaks[args[1]], float64(size)*1024/1e6)
			}
		}
		select {
		case err := <-done:
			return peaks, err
		case <-ticker.C:
		}
	}
}
