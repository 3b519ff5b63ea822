package authority

import (
	"bufio"
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"os"

	"google.golang.org/protobuf/encoding/protodelim"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/authority/feed"
	"github.com/fleetpki/fleetpki/internal/authority/signer"
	"github.com/fleetpki/fleetpki/internal/base/version"
	"github.com/fleetpki/fleetpki/internal/state"
)

// Dump sends the whole store as of one moment. It goes through a file, so that
// a slow receiver keeps no transaction open.
func (a *Authority) Dump(ctx context.Context, c Caller, send func(*pb.DumpResponse) error) error {
	if err := c.RequireFullAdmin(); err != nil {
		return err
	}
	if _, err := a.commit.Change(ctx, c, func(tx *state.Tx) error {
		tx.Log(&pb.Event{Action: pb.Action_ACTION_BACKED_UP})
		return nil
	}); err != nil {
		return err
	}
	spool, err := os.CreateTemp(string(a.dir), "backup-*.tmp")
	if err != nil {
		return err
	}
	// Where an open file can lose its name, not even a kill leaves it behind.
	if os.Remove(spool.Name()) != nil {
		defer os.Remove(spool.Name())
	}
	defer spool.Close()
	if err := a.spoolStore(ctx, spool); err != nil {
		return fmt.Errorf("copy the store inside %s, which needs as much free space again: %w", string(a.dir), err)
	}
	if _, err := spool.Seek(0, io.SeekStart); err != nil {
		return err
	}
	for r := bufio.NewReader(spool); ; {
		page := &pb.DumpResponse{}
		err := protodelim.UnmarshalOptions{MaxSize: -1}.UnmarshalFrom(r, page)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = send(page)
		}
		if err != nil {
			return err
		}
	}
}

func (a *Authority) spoolStore(ctx context.Context, spool io.Writer) error {
	write := func(page *pb.DumpResponse) error {
		_, err := protodelim.MarshalTo(spool, page)
		return cmp.Or(err, ctx.Err())
	}
	return a.db.View(ctx, func(v *state.View) error {
		header := &pb.BackupHeader{
			Time: timestamppb.New(v.HeadTime()), Revision: v.Head().Revision, RootFingerprint: a.Trust().RootFingerprint(),
			IssuerIds: v.Chain().GetIssuerIds(), Names: a.names, Version: version.String(),
		}
		chain, err := ca.ParseChain(v.Chain().GetBundle())
		if err != nil {
			return err
		}
		for _, id := range header.GetIssuerIds() {
			key, err := x509.MarshalPKIXPublicKey(chain.Find(id).PublicKey)
			if err != nil {
				return err
			}
			header.IssuerKeys = append(header.IssuerKeys, key)
		}
		for _, public := range signer.MasterSigningKeys(v.MasterSigning()) {
			header.MasterSigningKeys = append(header.MasterSigningKeys, signer.MasterSigningName(public))
		}
		if err := write(&pb.DumpResponse{Header: header}); err != nil {
			return err
		}
		return v.Dump(feed.PageBytes, func(entries []*pb.StoreEntry) error { return write(&pb.DumpResponse{Entries: entries}) })
	})
}
