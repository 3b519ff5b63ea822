//go:build unix

package proxy_test

import (
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/proxy"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// BenchmarkSettle reports how many times more CPU ten times the losses cost an authority
// and a frontend together, from the restored authority's start until all is settled.
func BenchmarkSettle(b *testing.B) {
	for b.Loop() {
		few, many := settleCost(b, 3_000), settleCost(b, 30_000)
		b.ReportMetric(many.Seconds(), "cpu-s/30k")
		b.ReportMetric(many.Seconds()/few.Seconds(), "ratio")
	}
}

func cpuTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	require.NoError(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func settleCost(b *testing.B, lost int) time.Duration {
	a := fleettest.StartAuthority(b)
	defer a.Stop()
	config := proxy.Config{
		Dir: filepath.Join(b.TempDir(), "fe1"), Authorities: []string{a.GRPCAddress},
		TokenFile: a.TokenFile(pb.Role_ROLE_FRONTEND, "fe1"), Listen: "127.0.0.1:0", Logger: slog.New(slog.DiscardHandler),
	}
	ctx, cancel := context.WithCancel(b.Context())
	ended := make(chan error)
	go func() { ended <- proxy.Run(ctx, config) }()
	defer func() {
		cancel()
		require.NoError(b, <-ended)
	}()
	awaitFrontend := func() {
		require.Eventually(b, func() bool {
			status, err := a.Admin.Status(ctx, &pb.StatusRequest{})
			return err == nil && slices.ContainsFunc(status.GetFrontends(), func(f *pb.FrontendStatus) bool {
				return f.GetConnected() && f.GetLag() == 0 && f.GetReport().GetMoreLosses() == 0
			})
		}, 10*time.Minute, time.Second)
	}
	var minions []*pb.Minion
	var ids []string
	for n := range lost {
		ids = append(ids, fmt.Sprint("m", n))
		minions = append(minions, &pb.Minion{Id: ids[n], Keys: []*pb.SaltKey{{Text: fleettest.SaltKey(b, n), State: pb.State_STATE_ACCEPTED}}})
	}
	for page := range slices.Chunk(minions, 500) {
		_, err := a.Admin.ImportMinions(ctx, &pb.ImportMinionsRequest{Minions: page})
		require.NoError(b, err)
	}
	awaitFrontend()
	path := takeBackup(b, a)
	for page := range slices.Chunk(ids, 1000) {
		_, err := a.Admin.Revoke(ctx, &pb.RevokeRequest{Selection: fleettest.Names(page...)})
		require.NoError(b, err)
	}
	awaitFrontend()
	restore(b, a, path)

	before := cpuTime(b)
	awaitFrontend()
	for service := backupService(b, a); lost > 0; {
		page, err := service.ListLosses(ctx, &pb.ListLossesRequest{})
		require.NoError(b, err)
		require.NotEmpty(b, page.GetLosses())
		settle(b, a, false, page.GetLosses()...)
		lost -= len(page.GetLosses())
	}
	awaitFrontend()
	return cpuTime(b) - before
}
