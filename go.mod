module github.com/settle/settle

go 1.26.0

require github.com/cenkalti/backoff/v4 v4.3.0
