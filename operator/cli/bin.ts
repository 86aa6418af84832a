#!/usr/bin/env node
// Nothing is imported before the check, because an older Node.js fails on the imports with a stack trace.
if (parseInt(process.versions.node) < 26) {
  console.error(`apwa needs Node.js 26 or later, and this is ${process.versions.node}.`);
  process.exit(1);
}
// Compiling the libraries is most of a small run's time.
process.getBuiltinModule('module').enableCompileCache();
void import('./main.ts');
