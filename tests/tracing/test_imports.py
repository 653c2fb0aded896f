"""The tracer's files import one way, even for their annotations."""

import grimp


def test_no_file_of_the_tracer_imports_itself_through_others():
    graph = grimp.build_graph("jetfold", cache_dir=None)
    files = [x for x in graph.find_descendants("jetfold._tracing") if not graph.find_children(x)]
    pairs = [(a, b) for a in files for b in graph.find_modules_directly_imported_by(a)]
    assert len(files) > 30
    assert not [(a, b) for a, b in pairs if b in files and graph.chain_exists(b, a)]
