create table accounts (
    name  text   primary key,
    cents bigint not null default 0
);

-- A real ledger would make id unique. Here nothing but the worker keeps it so.
create table transfers (
    id     text   not null,
    source text   not null references accounts,
    target text   not null references accounts,
    cents  bigint not null
);

insert into accounts (name) values ('cash'), ('fees'), ('payroll'), ('sales'), ('tax');
