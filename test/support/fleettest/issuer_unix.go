//go:build unix

package fleettest

import (
	"bufio"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"github.com/stretchr/testify/require"

	"github.com/fleetpki/fleetpki/internal/base/display"
)

// Command returns an identity command that prints a JWT with these claims. It asks the test through named pipes, one caller at a time.
func (i *Issuer) Command(claims Claims) string {
	dir := i.t.TempDir()
	pipe := func(name string) *os.File {
		require.NoError(i.t, syscall.Mkfifo(filepath.Join(dir, name), 0o600))
		file, err := os.OpenFile(filepath.Join(dir, name), os.O_RDWR, 0)
		require.NoError(i.t, err)
		i.t.Cleanup(func() { _ = file.Close() })
		return file
	}
	audiences, jwts := pipe("audiences"), pipe("jwts")
	go func() {
		for lines := bufio.NewScanner(audiences); lines.Scan(); {
			_, _ = fmt.Fprintln(jwts, i.Sign(lines.Text(), claims))
		}
	}()
	return fmt.Sprintf(`echo "$FLEETPKI_AUDIENCE" >%s && read -r jwt <%s && echo "$jwt"`, display.Shell(audiences.Name()), display.Shell(jwts.Name()))
}
