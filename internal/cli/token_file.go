package cli

import (
	"fmt"
	"os"
	"runtime"
)

// keepPrivate closes a regular file that every user can read to all but its owner. The
// shell makes the file for `> token`, and makes it so under the usual umask.
func keepPrivate(file *os.File) error {
	if runtime.GOOS == "windows" {
		return nil
	}
	if info, err := file.Stat(); err == nil && info.Mode().IsRegular() && info.Mode().Perm()&0o007 != 0 {
		if err := file.Chmod(info.Mode().Perm() &^ 0o077); err != nil {
			return fmt.Errorf("every user could read the token in that file: %w; send the output to a file of your own", err)
		}
	}
	return nil
}
