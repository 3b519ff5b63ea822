package backup

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"google.golang.org/grpc"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/durable"
)

// Take has an authority dump its store, and replaces path with the backup once
// that is whole and on disk.
func Take(ctx context.Context, from pb.BackupServiceClient, path string, o Options) (*pb.BackupHeader, error) {
	if err := checkReplaceable(path); err != nil {
		return nil, err
	}
	staged, release, err := stage(filepath.Dir(path))
	if err != nil {
		return nil, fmt.Errorf("cannot write %q: %w; name a file in a directory that this user may write to", path, errors.Unwrap(err))
	}
	defer release()
	header, err := receive(ctx, from, staged, o)
	if err = errors.Join(err, staged.Chmod(0o600), staged.Sync(), staged.Close()); err == nil {
		err = os.Rename(staged.Name(), path)
	}
	if err != nil {
		return nil, errors.Join(err, os.Remove(staged.Name()))
	}
	return header, durable.SyncDir(filepath.Dir(path))
}

// checkReplaceable lets a backup take the place of an empty file or an earlier backup.
func checkReplaceable(path string) error {
	info, err := os.Lstat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case !info.Mode().IsRegular():
		return fmt.Errorf("%q is a directory, a link or a device; name a plain file", path)
	case info.Size() == 0:
		return nil
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	if start, _ := bufio.NewReader(file).Peek(len(magic)); string(start) != magic {
		return fmt.Errorf("%q exists and is not a backup, so it was left alone; name another file", path)
	}
	return nil
}

func receive(ctx context.Context, from pb.BackupServiceClient, to io.Writer, o Options) (*pb.BackupHeader, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := from.Dump(ctx, &pb.DumpRequest{}, grpc.MaxCallRecvMsgSize(maxFrame))
	if err != nil {
		return nil, err
	}
	page, err := stream.Recv()
	if err != nil {
		return nil, err
	}
	header := page.GetHeader()
	w, err := newWriter(to, header, o)
	for err == nil {
		if err = w.add(page.GetEntries()); err == nil {
			page, err = stream.Recv()
		}
	}
	if !errors.Is(err, io.EOF) {
		return nil, err
	}
	var keys map[string][]byte
	if o.Keys != nil {
		if keys, err = o.Keys(header); err != nil {
			return nil, err
		}
	}
	return header, w.finish(keys)
}
