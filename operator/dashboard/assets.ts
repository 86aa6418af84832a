export const STYLE = `
:root { --text: #1f2933; --quiet: #616e7c; --line: #e4e7eb; --good: #16794c; --bad: #c62828; --accent: #2458c6; --warn: #a15c00; }
* { box-sizing: border-box; }
body { margin: 0; font: 14px/1.5 system-ui, sans-serif; color: var(--text); background: #f5f7fa; }
header { display: flex; gap: 10px; align-items: baseline; padding: 14px max(24px, calc(50% - 576px)); background: var(--text); color: #cbd2d9; }
header a { color: #fff; }
header h1 { margin: 0; font-size: 14px; color: #fff; }
.brand { font-size: 18px; font-weight: 700; }
.source { margin-left: auto; }
main { max-width: 1200px; margin: 0 auto; padding: 8px 24px 48px; }
a { color: var(--accent); text-decoration: none; font-weight: 600; }
a:hover { text-decoration: underline; }
h2 { margin: 24px 0 8px; font-size: 15px; }
h3, .card > p, .card > details, .card > pre { margin: 12px 16px; font-size: inherit; }
.card, .figures div { background: #fff; border: 1px solid var(--line); border-radius: 8px; overflow-x: auto; }
.card > svg { display: block; margin: 8px; max-width: calc(100% - 16px); height: auto; }
table { width: 100%; border-collapse: collapse; }
th, td { padding: 9px 16px; text-align: left; vertical-align: top; }
th { color: var(--quiet); font-size: 12px; white-space: nowrap; }
td { border-top: 1px solid var(--line); overflow-wrap: break-word; max-width: 640px; }
td:first-child a { white-space: nowrap; }
.number { text-align: right; font-variant-numeric: tabular-nums; }
pre { margin: 0; white-space: pre-wrap; overflow-wrap: anywhere; font: 13px/1.5 ui-monospace, monospace; }
details pre { margin: 6px 0; padding: 8px; background: #f5f7fa; border-radius: 4px; }
summary { cursor: pointer; }
.quiet { color: var(--quiet); }
.headline { margin: 20px 0 16px; }
.badge { padding: 2px 10px; border-radius: 10px; font-size: 12px; font-weight: 600; white-space: nowrap; color: var(--accent); background: #e3ecfd; }
.badge.Ready, .badge.Complete { color: var(--good); background: #dcf5e7; }
.badge.Stalled { color: var(--warn); background: #fff1d6; }
.badge.Failed { color: var(--bad); background: #fde4e4; }
.figures { display: flex; flex-wrap: wrap; gap: 12px; margin: 0; }
.figures div { flex: 1 1 auto; padding: 10px 16px; }
dt { color: var(--quiet); font-size: 12px; }
dd { margin: 0; font-size: 19px; font-weight: 600; white-space: nowrap; }
.progress { white-space: nowrap; font-variant-numeric: tabular-nums; }
.bar { width: 160px; height: 8px; margin-right: 10px; border-radius: 4px; background: var(--line); }
.good { fill: #27a06a; }
.bad { fill: var(--bad); }
`;

/** Polls the page, replaces <main> if it changed, and preserves which <details> elements are open. */
export const SCRIPT = `
let currentHtml = document.querySelector('main').innerHTML;
async function refreshPage() {
  if (document.hidden) return;
  const newMain = new DOMParser().parseFromString(await (await fetch(location.href)).text(), 'text/html').querySelector('main');
  if (newMain.innerHTML === currentHtml) return;
  currentHtml = newMain.innerHTML;
  const open = [...document.querySelectorAll('details')].map((details) => details.open);
  newMain.querySelectorAll('details').forEach((details, i) => (details.open = open[i]));
  document.querySelector('main').replaceWith(newMain);
}
(async () => {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, 2000));
    const isDisconnected = await refreshPage().then(() => false, () => true);
    document.querySelector('.disconnected').hidden = !isDisconnected;
  }
})();
`;
