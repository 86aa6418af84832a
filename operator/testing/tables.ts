import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { afterAll } from '@jest/globals';
import { dataTableSpec, type TableVersion } from '../api/v1alpha1/table.ts';
import type { Row } from '../common/json.ts';
import { FileSystemStore } from '../store/file-system.ts';
import { loadTable, type SourceAccess } from '../tables/sources.ts';
import { Tables } from '../tables/tables.ts';

type Files = Record<string, string | Uint8Array>;

interface Fixture {
  store: FileSystemStore;
  tables: Tables;
  /** A new directory with these files. */
  createDirectory: (files?: Files) => string;
  /** Loads a DataTable's spec, whose source is by default a volume with these files. */
  load: (files: Files, spec?: object) => Promise<TableVersion>;
  readAllRows: (table: TableVersion | Promise<TableVersion>) => Promise<Row[]>;
}

export function createMountedAccess(root: string, secret: Record<string, string> = {}): SourceAccess {
  const getRoot = (): Promise<string> => Promise.resolve(root);
  return { mountVolume: getRoot, mountConfigMap: getRoot, readSecret: (_name, key) => Promise.resolve(secret[key]) };
}

/** Tables over a temporary store, for one test file. */
export function createTablesFixture(): Fixture {
  const root = mkdtempSync(join(tmpdir(), 'apwa-tables-'));
  const store = new FileSystemStore(join(root, 'store'));
  const tables = new Tables(store, root);
  afterAll(() => tables.close().then(() => rmSync(root, { recursive: true })));
  const createDirectory = (files: Files = {}): string => {
    const made = mkdtempSync(join(root, 'files-'));
    for (const [name, content] of Object.entries(files)) {
      mkdirSync(dirname(join(made, name)), { recursive: true });
      writeFileSync(join(made, name), content);
    }
    return made;
  };
  const source = { volume: { claimName: 'data', path: '.' } };
  return {
    store,
    tables,
    createDirectory,
    load: (files, spec) =>
      loadTable(tables, dataTableSpec.parse({ source, ...spec }), {}, createMountedAccess(createDirectory(files))),
    readAllRows: async (table) => (await Array.fromAsync(tables.readRows(await table))).flat(),
  };
}
