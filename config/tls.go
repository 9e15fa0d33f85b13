package config

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"os"
)

func (c *Config) loadTLS(files *tlsFiles, section string) (*tls.Config, error) {
	if c.options.TLS != nil || files == nil {
		return c.options.TLS, nil
	}
	config := &tls.Config{ServerName: files.ServerName, MinVersion: tls.VersionTLS12}
	if files.CA != "" {
		pem, err := os.ReadFile(c.file.Path(files.CA))
		if config.RootCAs = x509.NewCertPool(); err == nil && !config.RootCAs.AppendCertsFromPEM(pem) {
			err = errors.New("the file has no certificate; give one in PEM form, which starts with -----BEGIN CERTIFICATE-----")
		}
		if err != nil {
			return nil, c.file.At(withoutPath(err), section, "tls", "ca")
		}
	}
	if files.Cert == "" {
		if files.Key != "" {
			return nil, c.file.At(errors.New("a key needs its certificate; add cert"), section, "tls", "key")
		}
		return config, nil
	}
	config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
		pair, err := tls.LoadX509KeyPair(c.file.Path(files.Cert), c.file.Path(cmp.Or(files.Key, files.Cert)))
		if err != nil {
			return nil, c.file.At(fmt.Errorf("loading the certificate and its key: %w", withoutPath(err)), section, "tls", "cert")
		}
		return &pair, nil
	}
	_, err := config.GetClientCertificate(nil)
	return config, err
}

// withoutPath keeps a key that was given in place of its path out of the error.
func withoutPath(err error) error {
	if e, ok := errors.AsType[*fs.PathError](err); ok {
		return fmt.Errorf("%w; give the path of a PEM file, absolute or from this file's directory", e.Err)
	}
	return err
}
