package cli

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/urfave/cli/v2"
	"google.golang.org/grpc"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/cli/cmdline"
)

type verifyJSON struct {
	OK          bool   `json:"ok"`
	Revision    uint64 `json:"revision"`
	Anchor      string `json:"anchor"`
	Fault       string `json:"fault,omitempty"`
	BadRevision uint64 `json:"bad_revision,omitempty"`
}

func auditVerifyCommand() *cli.Command {
	return &cli.Command{
		Name:  "verify",
		Usage: "check the log's hash chain and the store's invariants",
		Description: `It works while the authority serves, and on its data directory while it does not.
Keep the anchor that it prints somewhere else: only that shows a rewritten log.

Examples:
  fleetpki audit verify
  fleetpki audit verify --anchor "$(cat last-anchor)"`,
		Flags:  []cli.Flag{cmdline.Flag("anchor", "", "also check that the log still holds `ANCHOR`, from an earlier check", parseAnchor)},
		Action: auditVerify,
	}
}

func parseAnchor(text string) (*pb.Position, error) {
	number, digest, _ := strings.Cut(strings.TrimSpace(text), ":")
	revision, numberErr := strconv.ParseUint(number, 10, 64)
	hash, hashErr := hex.DecodeString(digest)
	if numberErr != nil || hashErr != nil || len(hash) != sha256.Size {
		return nil, errors.New("write the REVISION:HASH that `fleetpki audit verify` printed")
	}
	return &pb.Position{Revision: revision, Hash: hash}, nil
}

func auditVerify(c *cli.Context) error {
	anchor := cmdline.Value[*pb.Position](c, "anchor")
	var reply *pb.VerifyResponse
	err := connectAsAdmin(c, func(conn grpc.ClientConnInterface) (err error) {
		reply, err = pb.NewAuditServiceClient(conn).Verify(c.Context, &pb.VerifyRequest{Anchor: anchor})
		return err
	})
	if kind := errkind.Of(err); err != nil && kind != errkind.Forbidden && kind != errkind.Exhausted {
		if isAuthority, _ := authority.Initialized(dataDir(c)); isAuthority {
			var localErr error
			if reply, localErr = authority.VerifyStopped(c.Context, dataDir(c), anchor); localErr == nil {
				err = nil
			}
			err = errors.Join(localErr, err)
		}
	}
	if err != nil {
		return err
	}
	head := reply.GetHead()
	result := verifyJSON{reply.GetFault() == "", head.GetRevision(), fmt.Sprintf("%d:%x", head.GetRevision(), head.GetHash()), reply.GetFault(), reply.GetBadRevision()}
	if c.Bool("json") {
		err = printJSON(c, result)
	} else if result.OK {
		printf(c, "The log's %d entries are sound, and the store is what they make of it.\nAnchor: %s\n", result.Revision, result.Anchor)
	}
	if !result.OK {
		return fmt.Errorf("%s; keep a copy of the store as evidence, and put a sound one back with `fleetpki restore`", result.Fault)
	}
	return err
}
