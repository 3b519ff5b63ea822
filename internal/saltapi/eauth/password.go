package eauth

import (
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/fleetpki/fleetpki/internal/textfile"
)

// ReadPassword returns the one line that from holds. Spaces are part of it.
func ReadPassword(from *os.File) (string, error) {
	data, err := io.ReadAll(io.LimitReader(from, maxPassword+1))
	if err != nil {
		return "", fmt.Errorf("read the password: %w", err)
	}
	password := strings.Trim(string(textfile.Normalize(data)), "\n")
	if password == "" || len(data) > maxPassword || strings.Contains(password, "\n") {
		return "", fmt.Errorf("%s must hold the password alone, on one line", from.Name())
	}
	return password, nil
}

// ReadPasswordFile is ReadPassword for a path.
func ReadPasswordFile(path string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", fmt.Errorf("read the password: %w", err)
	}
	defer file.Close()
	return ReadPassword(file)
}
