//go:build linux

package main

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"errors"
	"math/big"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/offline/cadir"
	"github.com/fleetpki/fleetpki/test/support/fleettest"
)

// fakeCA signs whatever it is told to.
type fakeCA struct {
	*server
	t   *testing.T
	key crypto.Signer
}

func newFakeCA(t *testing.T) fakeCA {
	t.Helper()
	dir, err := (&bench{work: t.TempDir()}).fleetSource(1)
	require.NoError(t, err)
	source, err := cadir.Open(dir)
	require.NoError(t, err)
	return fakeCA{&server{keyType: ca.ECP256, issuers: []*x509.Certificate{source.Signer}}, t, source.Key}
}

func (f fakeCA) issue(name string, key crypto.PublicKey, serial int64) []byte {
	template := &x509.Certificate{SerialNumber: big.NewInt(serial), Subject: pkix.Name{CommonName: name}}
	der, err := x509.CreateCertificate(rand.Reader, template, f.issuers[0], key, f.key)
	require.NoError(f.t, err)
	return ca.EncodeCertificate(der)
}

func (f fakeCA) crl(serials ...int64) string {
	now := time.Now()
	template := &x509.RevocationList{Number: big.NewInt(1), ThisUpdate: now, NextUpdate: now.Add(time.Hour)}
	for _, serial := range serials {
		template.RevokedCertificateEntries = append(template.RevokedCertificateEntries, x509.RevocationListEntry{SerialNumber: big.NewInt(serial), RevocationTime: now})
	}
	der, err := x509.CreateRevocationList(rand.Reader, template, f.issuers[0], f.key)
	require.NoError(f.t, err)
	return string(ca.EncodeCRL(der))
}

func TestWrongCertificatesAreCaught(t *testing.T) {
	f := newFakeCA(t)
	a, b := host{name: "a", key: fleettest.NewKey(t).Public()}, host{name: "b", key: fleettest.NewKey(t).Public()}
	check := func(second []byte) error {
		_, err := f.checkIssued([]host{a, b}, [][]byte{f.issue("a", a.key, 1), second})
		return err
	}
	require.NoError(t, check(f.issue("b", b.key, 2)))
	require.ErrorContains(t, check(f.issue("a", b.key, 2)), `the certificate of "a"`)
	require.ErrorContains(t, check(f.issue("b", a.key, 2)), "another key")
	require.ErrorContains(t, check(f.issue("b", b.key, 1)), "same serial")
	require.ErrorContains(t, check(newFakeCA(t).issue("b", b.key, 2)), "not from this CA")
	require.Error(t, check(nil))
	f.keyType = ca.RSA4096
	require.ErrorContains(t, check(f.issue("b", b.key, 2)), "no rsa-4096 key")
}

func TestLateRevocationsAreCaught(t *testing.T) {
	f, serials := newFakeCA(t), []*big.Int{big.NewInt(1), big.NewInt(2)}
	require.NoError(t, f.checkRevoked(serials, []string{f.crl(1), f.crl(1, 2)}))
	require.ErrorContains(t, f.checkRevoked(serials, []string{f.crl(1, 2), f.crl(1)}), "serial 2 was acknowledged")
	require.ErrorContains(t, f.checkRevoked(serials, []string{f.crl(1), newFakeCA(t).crl(2)}), "not from this CA")
	require.Error(t, f.checkRevoked(serials, []string{f.crl(1), ""}))
}

func TestWrongStatusesAreCaught(t *testing.T) {
	const a, b = `{"name":"a","state":"signed"}`, `{"name":"b","state":"signed"}`
	require.NoError(t, checkStatus([]byte(a), status{"a", "signed"}))
	require.Error(t, checkStatus([]byte(b), status{"a", "signed"}))
	require.NoError(t, checkList([]byte("["+a+","+b+"]"), []string{"a"}, "signed", 1))
	require.ErrorContains(t, checkList([]byte("["+a+","+b+"]"), []string{"a"}, "signed", 0), "2 hosts are listed")
	require.ErrorContains(t, checkList([]byte("["+a+","+a+"]"), []string{"a"}, "signed", 1), "2 times")
	require.ErrorContains(t, checkList([]byte("["+a+"]"), []string{"a"}, "requested", 1), "0 times")
}

func TestAMissIsNoFailure(t *testing.T) {
	var r report
	fast, slow := figure{Of: "fast", Value: 3000, Unit: "/s", ServerCPU: 0.25}, figure{Of: "slow", Value: 1000, Unit: "/s"}
	r.compare("1", "a", goal{AtLeast: 3}, fast, slow, fast, figure{})
	r.compare("2", "b", goal{AtMost: 1}, figure{}, slow)
	r.limit("3", "c", slow, 1000)
	r.limit("3", "d", fast, 1000)
	var text strings.Builder
	file := filepath.Join(t.TempDir(), "report.json")
	require.NoError(t, r.publish(&text, file))
	assert.Contains(t, text.String(), "| 1 | a | fast: 3000 /s (0.250 CPU-ms each) | slow: 1000 /s | 3.00 | 3.00 | ≥ 3 | met |\n")

	saved, err := os.ReadFile(file)
	require.NoError(t, err)
	var read report
	require.NoError(t, json.Unmarshal(saved, &read))
	var verdicts []string
	for _, row := range read.Rows {
		verdicts = append(verdicts, row.Verdict)
	}
	assert.Equal(t, []string{met, missed, notMeasured, notMeasured, met, missed}, verdicts)

	r.fail(errors.New("wrong answer"))
	require.ErrorContains(t, r.publish(&text, ""), "wrong answer")
}

func TestAGoalMustHoldInEveryRun(t *testing.T) {
	r := report{Setup: setup{Runs: 3}}
	for what, values := range map[string][]float64{"always": {9, 7, 8}, "twice": {9, 11, 8}, "cut short": {9, 8}} {
		for _, value := range values {
			r.limit("churn", what, figure{Of: "ours", Value: value, Unit: "ms"}, 10)
		}
	}
	r.limitOnce("growth", "size", figure{Of: "ours", Value: 5, Unit: "ms"}, 10)
	var text strings.Builder
	require.NoError(t, r.publish(&text, ""))
	for _, want := range []string{
		"| churn | always | ours: 8.00 ms | limit: 10.0 ms | 0.800 | 0.900, 0.700, 0.800 | ≤ 1 | met |",
		"| 0.900 | 0.900, 1.10, 0.800 | ≤ 1 | missed |",
		"| 0.900, 0.800 | ≤ 1 | not measured |",
		"| 0.500 | measured once | ≤ 1 | met |",
	} {
		assert.Contains(t, text.String(), want)
	}
}

func TestEachAgentHasAnRSA2048KeyOfItsOwn(t *testing.T) {
	a, err := newAgents()
	require.NoError(t, err)
	moduli := map[string]bool{}
	for range 2 {
		hosts, err := a.next(20)
		require.NoError(t, err)
		for _, h := range hosts {
			request, err := ca.ParseRequest(h.name, h.csr)
			require.NoError(t, err)
			require.Equal(t, ca.RSA2048, ca.KeyTypeOf(request.PublicKey))
			moduli[request.PublicKey.(*rsa.PublicKey).N.String()] = true
		}
	}
	assert.Len(t, moduli, 40)
}

func TestPeakHeap(t *testing.T) {
	const trace = `gc 7 @0.5s 2%: 0.02+3.1+0.01 ms clock, 0.04+0.1/1.2/0+0.02 ms cpu, 110->123->60 MB, 130 MB goal, 0 MB stacks, 0 MB globals, 2 P
level=INFO msg=ready
gc 8 @0.9s 2%: 0.02+3.1+0.01 ms clock, 0.04+0.1/1.2/0+0.02 ms cpu, 90->95->5 MB, 120 MB goal, 0 MB stacks, 0 MB globals, 2 P
`
	assert.InDelta(t, 123, peakHeap("", []byte(trace)).Value, 0)
	assert.Zero(t, peakHeap("", []byte("level=INFO msg=ready\n")))
}

func TestTurnsAlternateAndGiveTheMedian(t *testing.T) {
	rates := map[string][turns]float64{"a": {9, 1, 5, 7, 2}, "b": {10, 90, 30, 20, 40}}
	order := ""
	medians, err := inTurns([]string{"a", "b"}, func(subject string, turn int) (figure, error) {
		order += subject
		return figure{Value: rates[subject][turn]}, nil
	})
	require.NoError(t, err)
	require.Equal(t, "ababababab", order)
	require.Equal(t, []figure{{Value: 5}, {Value: 30}}, medians)
}
