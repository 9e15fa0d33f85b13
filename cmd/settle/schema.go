package main

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/settle/settle/idempotency/postgres"
	"github.com/settle/settle/idempotency/sqldb"
)

func (a *app) schemaCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "schema [postgres|mysql|sqlite]", Short: "Print the SQL that creates an idempotency store's tables",
		Long:      "Prints the SQL that creates the tables of a store, for a migration tool. Without an argument\nthe store is that of SETTLE_STORE or the configuration file. It does not connect.",
		ValidArgs: []string{"postgres", "mysql", "sqlite"}, Args: cobra.MaximumNArgs(1),
	}
	table := cmd.Flags().String("table", "", "the table's `name` (default as configured)")
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		settings, err := a.load()
		if err != nil {
			return err
		}
		kind, config, err := settings.Store()
		if err != nil {
			return err
		}
		if len(args) > 0 {
			kind = args[0]
		}
		config.Table = cmp.Or(*table, config.Table)
		schema, err := schemaOf(kind, config)
		if err != nil {
			return err
		}
		if a.json {
			return a.writeJSON(map[string]string{"store": kind, "sql": schema})
		}
		_, err = fmt.Fprintln(a.out, strings.TrimSpace(schema))
		return err
	}
	return cmd
}

func schemaOf(kind string, config sqldb.Config) (string, error) {
	switch kind {
	case "postgres":
		return postgres.Schema(postgres.Config(config))
	case "mysql":
		return sqldb.Schema(sqldb.MySQL, config)
	case "sqlite":
		return sqldb.Schema(sqldb.SQLite, config)
	}
	return "", usagef("%q is not a SQL store; name postgres, mysql or sqlite", kind)
}
