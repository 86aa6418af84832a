import { mkdtemp, readdir, readFile, rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join, relative } from 'node:path';
import { DuckDBInstance } from '@duckdb/node-api';

/** The files below a directory, hidden ones too, that hold the marker. Parquet is compressed, so it is read as rows. */
export async function findFilesContaining(directory, marker) {
  const database = await DuckDBInstance.create();
  const connection = await database.connect();
  const found = [];
  for (const entry of await readdir(directory, { recursive: true, withFileTypes: true })) {
    if (!entry.isFile()) continue;
    const path = join(entry.parentPath, entry.name);
    let text = await readFile(path, 'utf8');
    if (text.startsWith('PAR1'))
      text = JSON.stringify((await connection.runAndReadAll('FROM read_parquet(?)', [path])).getRowsJson());
    if (text.includes(marker)) found.push(relative(directory, path));
  }
  connection.closeSync();
  database.closeSync();
  return found.sort((a, b) => (a < b ? -1 : 1));
}

/** The same for a bucket. */
export async function findMarkerLocations(store, marker) {
  const copy = await mkdtemp(join(tmpdir(), 'apwa-marker-'));
  for (const key of await store.list('')) await store.fetchFile(key, copy);
  return findFilesContaining(copy, marker).finally(() => rm(copy, { recursive: true }));
}
